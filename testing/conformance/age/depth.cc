// More operations pending than a fixed table, a ring or a pool of credit holds.
#include "testing/conformance/age/support.h"

namespace plait::conformance {
namespace {

struct Depth {
  uint64_t messages;
  uint64_t bytes;  // The least. With 0, they are small but for a few that are not.
  bool many_tags;
};

uint64_t BytesAt(const Depth& depth, uint64_t number) {
  if (depth.bytes != 0) return depth.bytes + Scramble(number, 6) % 1000;
  return number % 1000 == 99 ? kRendezvousBytes : FewBytes(number);
}

uint64_t ArenaBytes(const Depth& depth) {
  uint64_t bytes = 0;
  for (uint64_t number = 0; number < depth.messages; ++number) bytes += BytesAt(depth, number) + 32;
  return bytes;
}

std::vector<Depth> Depths(const Rank& rank) {
  // A backend may search a list for each tag, which takes the square of the depth.
  const bool on_host = accelerator == nullptr;
  const uint64_t searched = ByLevel(rank, 300, 4200, 17000);
  const uint64_t in_order = on_host ? ByLevel(rank, 300, 66000, 140000) : searched;
  const uint64_t large = std::min(searched, ByLevel(rank, 20, 1100, 4200));
  std::vector<Depth> depths{{in_order, 0, false},
                            {searched / 2, 3000, false},
                            {large, kRendezvousBytes, false},
                            {large / 15, kMiB, false}};
  if (rank.Has(kTagged)) {
    depths.insert(depths.end(), {{searched, 0, true}, {large, kRendezvousBytes, true}});
  }
  return depths;
}

// The late side posts distinct tags in reverse, so the last to be posted is needed first.
void AddMessages(Workload& work, const Depth& depth, plait_kind kind, int peer, bool late,
                 uint64_t first) {
  for (uint64_t i = 0; i < depth.messages; ++i) {
    const uint64_t place = late && depth.many_tags ? depth.messages - 1 - i : i;
    const uint32_t tag = depth.many_tags ? 1 + place : 0;
    work.Add({kind, first + place, BytesAt(depth, place), peer, tag});
  }
}

// All of the `early` kind are posted before any of the other. With tags that is so in both
// directions at once. Without, a rank's messages run in order, so it has only one kind.
void GoDeep(Rank& rank, plait_kind early) {
  const Group& world = rank.world();
  const plait_kind late = early == PLAIT_SEND ? PLAIT_RECV : PLAIT_SEND;
  const std::vector<Depth> depths = Depths(rank);
  Workload work(rank, world, ArenaBytes(std::ranges::max(depths, {}, ArenaBytes)));
  uint64_t turn = 0;
  for (const Depth& depth : depths) {
    for (const Posting posting : {Posting::kOneByOne, Posting::kBatch}) {
      rank.NoteProgress();
      const bool is_early = rank.Has(kTagged) || static_cast<int>(turn % 2) == rank.number();
      const bool is_late = rank.Has(kTagged) || !is_early;
      const uint64_t first = ++turn * 1'000'000;
      if (is_early) AddMessages(work, depth, early, rank.At(1), false, first);
      if (is_late) AddMessages(work, depth, late, rank.At(1), true, first);
      if (is_early) work.Post(posting, depth.messages);
      // The barrier has each rank take in what has come early.
      rank.Has(kTagged) ? world.Barrier() : rank.StoreBarrier("posted " + std::to_string(turn));
      const std::string account = "when " + std::to_string(depth.messages) +
                                  (early == PLAIT_SEND ? " sends" : " receives") + " with " +
                                  (depth.many_tags ? "a tag each" : "one tag") + " were posted " +
                                  (posting == Posting::kBatch ? "in a batch" : "one by one") +
                                  " before any of their partners, from message " +
                                  std::to_string(first) + " on";
      // Nothing that waits may hold up, or harm, other calls.
      if (depth.many_tags && depth.bytes == 0) {
        EXPECT_TRUE(RandomCallsWork(rank, world, ByLevel(rank, 3, 150, 1000))) << account;
      }
      ASSERT_TRUE(work.Finish(posting)) << account;
    }
  }
}

CONFORMANCE_TEST(AGE_5, ManyPendingSends, .fewest_ranks = 2, .most_ranks = 2) {
  GoDeep(rank, PLAIT_SEND);
}
CONFORMANCE_TEST(AGE_5, ManyPendingReceives, .fewest_ranks = 2, .most_ranks = 2) {
  GoDeep(rank, PLAIT_RECV);
}

// One rank begins only when the others have posted all. In the rooted operations they may get far
// ahead of it.
CONFORMANCE_TEST(AGE_6, ManyQueuedCollectives, .fewest_ranks = 2, .most_ranks = 3) {
  const uint64_t most = ByLevel(rank, 70, rank.size() == 2 ? 4200 : 1100, 17000);
  Workload work(rank, rank.world(), most * 512 + (most / 500 + 1) * 4 * kRendezvousBytes);
  // Each with root 0, and the rank that is late. 0 is for a mix of operations.
  const auto turns = std::to_array<std::pair<plait_kind, int>>({{0, 0},
                                                                {0, 1},
                                                                {PLAIT_BROADCAST, 1},
                                                                {PLAIT_SCATTER, 1},
                                                                {PLAIT_REDUCE, 0},
                                                                {PLAIT_GATHER, 0}});
  for (size_t turn = 0; turn < turns.size(); ++turn) {
    rank.NoteProgress();
    const auto [kind, late] = turns[turn];
    const uint64_t depth = turn == 0 ? most : std::max<uint64_t>(most / 4 + 1, 70);
    for (uint64_t number = turn * most; number < turn * most + depth; ++number) {
      const uint64_t bytes = number % 500 == 499 ? kRendezvousBytes : FewBytes(number);
      work.Add(kind != 0 ? Call{kind, number, bytes}
                         : VariedCall(kCollectives[number % kCollectives.size()], number, bytes,
                                      rank.size()));
    }
    const Posting posting = turn % 2 == 0 ? Posting::kOneByOne : Posting::kBatch;
    if (rank.number() != late) work.Post(posting);
    rank.StoreBarrier("queued " + std::to_string(turn));
    ASSERT_TRUE(work.Finish(posting))
        << "when " << depth << " collectives were posted before " << Named(late)
        << " posted any, from call " << turn * most << " on";
  }
}

}  // namespace
}  // namespace plait::conformance
