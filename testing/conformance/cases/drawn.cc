// The tests whose calls are drawn from the seed. The coordinator shrinks their failures.
#include <cmath>
#include <cstring>
#include <deque>

#include "testing/conformance/cases/support.h"
#include "testing/conformance/generator/covering.h"
#include "testing/conformance/generator/space.h"
#include "testing/conformance/generator/sweep.h"
#include "testing/conformance/process/thread_state.h"

namespace plait::conformance {
namespace {

// Equal for equal results. Which NaN a rank gets is its own affair.
template <typename Word>
uint64_t HashOfFloats(std::string bytes, plait_type type) {
  const auto infinity = static_cast<Word>(EncodeFloat(type, INFINITY));
  for (size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &bytes[at], sizeof(Word));
    if (static_cast<Word>(word << 1) > static_cast<Word>(infinity << 1)) word = infinity + 1;
    std::memcpy(&bytes[at], &word, sizeof(Word));
  }
  return std::hash<std::string>()(bytes);
}

// Several results of an allreduce may be right, but the ranks must all get one of them. Each
// compares with the rank before it, through the store.
::testing::AssertionResult RanksAgree(Rank& rank, const Group& group, const Exercise& exercise,
                                      uint64_t call) {
  const Spec& spec = exercise.spec();
  if (spec.kind != PLAIT_ALLREDUCE || !IsFloat(spec.type) || spec.count == 0) {
    return ::testing::AssertionSuccess();
  }
  const auto hash = BytesOf(spec.type) == 2   ? HashOfFloats<uint16_t>
                    : BytesOf(spec.type) == 4 ? HashOfFloats<uint32_t>
                                              : HashOfFloats<uint64_t>;
  const std::string own = std::to_string(hash(exercise.OutputBytes(), spec.type));
  const std::string word = "bits of call " + std::to_string(call) + " for ";
  const int self = group.rank();
  if (self + 1 < group.size()) rank.Say(word + std::to_string(self + 1), own);
  if (self == 0 || rank.Take(word + std::to_string(self)) == own) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "after " << Describe(spec) << ", the result has other "
                                       << "bits than on " << Named(self - 1);
}

::testing::AssertionResult Passes(Rank& rank, const Group& group, Exercise& exercise,
                                  uint64_t call) {
  rank.NoteCall(exercise.spec(), group.size());
  const ThreadState before;
  const auto result = exercise.Finish(group);
  if (!(before == ThreadState())) return before.Unchanged(Describe(exercise.spec()));
  return result ? RanksAgree(rank, group, exercise, call) : result;
}

void RunDraws(Rank& rank, const std::vector<Draw>& draws) {
  const Group& world = rank.world();
  for (uint64_t call = 0; call < draws.size(); ++call) {
    if (draws[call].group != rank.group()) continue;
    Exercise exercise(world, draws[call].spec);
    ASSERT_TRUE(Passes(rank, world, exercise, call));
  }
}

void AtEverySize(Rank& rank, std::initializer_list<plait_kind> kinds) {
  std::vector<Draw> draws;
  for (const plait_kind kind : kinds) {
    std::ranges::copy(DrawSweep(rank.campaign(), kind), std::back_inserter(draws));
  }
  RunDraws(rank, draws);
}

CONFORMANCE_TEST(COL_2, Broadcast, .drawn = true) { AtEverySize(rank, {PLAIT_BROADCAST}); }
CONFORMANCE_TEST(COL_3, Allreduce, .drawn = true) { AtEverySize(rank, {PLAIT_ALLREDUCE}); }
CONFORMANCE_TEST(COL_4, Reduce, .drawn = true) { AtEverySize(rank, {PLAIT_REDUCE}); }
CONFORMANCE_TEST(COL_5, Allgather, .drawn = true) {
  AtEverySize(rank, {PLAIT_ALLGATHER, PLAIT_ALLGATHERV});
}
CONFORMANCE_TEST(COL_6, Gather, .drawn = true) { AtEverySize(rank, {PLAIT_GATHER, PLAIT_GATHERV}); }
CONFORMANCE_TEST(COL_7, Scatter, .drawn = true) {
  AtEverySize(rank, {PLAIT_SCATTER, PLAIT_SCATTERV});
}
CONFORMANCE_TEST(COL_8, ReduceScatter, .drawn = true) {
  AtEverySize(rank, {PLAIT_REDUCE_SCATTER, PLAIT_REDUCE_SCATTERV});
}
CONFORMANCE_TEST(COL_9, Alltoall, .drawn = true) {
  AtEverySize(rank, {PLAIT_ALLTOALL, PLAIT_ALLTOALLV});
}
CONFORMANCE_TEST(P2P_1, Send, .fewest_ranks = 2, .drawn = true) { AtEverySize(rank, {PLAIT_SEND}); }

CONFORMANCE_TEST(COL_13, Combinations, .drawn = true) {
  RunDraws(rank, DrawCombinations(rank.campaign()));
}

// The barrier keeps each rank until the others have verified the call.
CONFORMANCE_TEST(COL_13, OneCase, .drawn = true, .only = Only::kForACase) {
  RunDraws(rank, {{rank.group(), rank.only_case()}});
  if (!::testing::Test::HasFailure()) rank.world().Barrier();
}

// Up to eight random calls, pending at once unless there is only one.
::testing::AssertionResult RandomCallsPass(Rank& rank, const Group& group, Random& random,
                                           uint64_t& calls) {
  Campaign campaign = rank.campaign();
  campaign.groups = {group.size()};
  const Space space(campaign);
  std::deque<Exercise> exercises;
  const uint64_t depth = random.OneOf(std::array{1, 1, 1, 2, 3, 8});
  while (exercises.size() < depth) {
    Point point = AnyPoint();
    space.Complete(point, random);
    const uint64_t end = std::max<uint64_t>(16 * kMiB / depth / group.size(), 2);
    const uint64_t bytes = DrawBytes(1, end, BytesOf(point[kType]), random);
    exercises.emplace_back(group, space.At(point, bytes, random).spec);
    if (depth > 1) exercises.back().Post(group);
  }
  for (Exercise& exercise : exercises) {
    if (auto result = Passes(rank, group, exercise, ++calls); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

// The world lasts throughout, so that its counters grow old. Subgroups come and go.
CONFORMANCE_TEST(COL_13, Soak, .drawn = true, .only = Only::kInASoak) {
  const Group& world = rank.world();
  const auto end = std::chrono::steady_clock::now() + rank.soak_time();
  const Values<int32_t> more({1});
  for (uint64_t round = 0; more.Read()[0] != 0; ++round) {
    Random random(rank.seed(), Scramble(rank.group(), round));
    std::vector<int32_t> members = Range(0, rank.size());
    random.Shuffle(members);
    members.resize(1 + random.Below(members.size()));
    const bool in_world = round % 4 != 3;
    if (in_world || std::ranges::count(members, rank.number()) != 0) {
      std::optional<Group> subgroup;
      if (!in_world) subgroup = world.Subgroup(members);
      uint64_t calls = round << 16;
      for (int turn = 0; turn < 32; ++turn) {
        ASSERT_TRUE(RandomCallsPass(rank, subgroup ? *subgroup : world, random, calls));
      }
    }
    const Values<int32_t> in_time({std::chrono::steady_clock::now() < end ? 1 : 0});
    world.Run(Placed(Allreduce(in_time.data(), more.data(), 1, PLAIT_MIN)));
  }
}

}  // namespace
}  // namespace plait::conformance
