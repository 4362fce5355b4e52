// Many calls, deep queues and many groups at once, in groups of every size. A fault that begins at
// some count stays from then on, so the random calls at the end meet all such faults together.
#include "testing/conformance/age/support.h"

namespace plait::conformance {
namespace {

constexpr uint64_t kPast12Bits = 4096 + 256;

// Each operation in turn. Ranks that share cores are slow, so the quick level makes few.
::testing::AssertionResult ManySmallCallsWork(Rank& rank, const Group& group) {
  std::vector<plait_kind> kinds = SendAndCollectives();
  kinds.insert(kinds.begin(), PLAIT_BARRIER);
  const uint64_t calls = ByLevel(rank, kPast8Bits, kPast12Bits,
                                 (accelerator == nullptr ? kinds.size() : 1) * kPast16Bits);
  Workload work(rank, group, kinds.size() * 4 * kKiB);
  for (uint64_t number = 0; number < calls;) {
    rank.NoteProgress();
    for (const plait_kind kind : kinds) {
      ++number;
      AddCall(work, group, kind, number, FewBytes(number));
    }
    if (auto result = work.Finish(); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

// Sends and receives that are never matched, and end with their group. The sends share their data,
// and are too long for a backend to buffer them all.
std::vector<Request> PostBacklog(Rank& rank, const Group& group, std::vector<std::byte>& memory) {
  const uint32_t depth = ByLevel(rank, kPast8Bits, kPast12Bits, kPast12Bits);
  memory.resize(kRendezvousBytes + depth);
  std::vector<Op> ops;
  for (uint32_t i = 0; i < depth; ++i) {
    ops.push_back(Send(memory.data(), kRendezvousBytes, rank.At(1), 1 + i));
    ops.push_back(Recv(&memory[kRendezvousBytes + i], 1, rank.At(-1), 1 + depth + i));
  }
  return group.PostBatch(ops);
}

CONFORMANCE_TEST(AGE_10, WornGroups, .fewest_ranks = 2, .most_ranks = kMostWorkloadRanks,
                 .drawn = true) {
  const auto subgroup = [&] { return rank.world().Subgroup(Range(0, rank.size())); };
  const uint64_t groups = ByLevel(rank, 1, 18, 66);
  for (uint64_t salt = 0; salt < groups; ++salt) {
    rank.NoteProgress();
    ASSERT_TRUE(Works(subgroup(), {.salt = salt})) << "That was in subgroup " << salt << ".";
  }
  std::vector<std::byte> backlog_memory;
  const Group group = subgroup();
  ASSERT_TRUE(ManySmallCallsWork(rank, group));
  // Without tags, or on a device, unmatched messages would hold up the others.
  const bool deep = rank.Has(kTagged) && accelerator == nullptr;
  const auto backlog = deep ? PostBacklog(rank, group, backlog_memory) : std::vector<Request>();
  const std::string state = "That came after " + std::to_string(groups) +
                            " groups and many calls, with " + std::to_string(backlog.size()) +
                            " sends and receives pending.";
  ASSERT_TRUE(RandomCallsWork(rank, group, ByLevel(rank, 10, 100, 1500))) << state;
  ASSERT_TRUE(RandomCallsWork(rank, group, ByLevel(rank, 3, 40, 500), PLAIT_SEND)) << state;
  rank.StoreBarrier("all are done");
}

}  // namespace
}  // namespace plait::conformance
