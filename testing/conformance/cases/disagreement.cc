// The last rank makes one call and the rest make another. Each must fail at that call, with a
// mismatch and not a timeout, and show both sides.
#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

using Words = std::vector<std::string>;

// A self-checking plugin may let a rank that only sends learn at its next call.
::testing::AssertionResult Disagrees(Rank& rank, const Group& group, const Exercise& exercise,
                                     Words words) {
  const Op& op = exercise.op();
  const bool root = op.peer == group.rank();
  const bool only_sends = root ? op.kind == PLAIT_BROADCAST || op.kind == PLAIT_SCATTER
                               : op.kind == PLAIT_REDUCE || op.kind == PLAIT_GATHER;
  // Asks the group, since auto has the capabilities of whichever backend it chose.
  const bool self_checking = (group.capabilities() & PLAIT_CAPABILITY_SELF_CHECKING) != 0;
  words.insert(words.end(), {"group \"", Named(rank.size() - 1)});
  return FailsWith(
      [&] {
        group.Run(op);
        if (only_sends && self_checking) group.Barrier();
      },
      PLAIT_ERROR_MISMATCH, words);
}

void Compare(Rank& rank, const Spec& usual, const Spec& odd, Words words) {
  const Group group = rank.world().Subgroup(Range(0, rank.size()));
  group.Barrier();
  rank.world().Barrier();
  const Exercise exercise(group, rank.number() == rank.size() - 1 ? odd : usual);
  words.emplace_back("#2");
  EXPECT_TRUE(Disagrees(rank, group, exercise, words))
      << "in " << Describe(usual) << " against " << Describe(odd);
  EXPECT_TRUE(FailsWith([&] { group.Barrier(); }, PLAIT_ERROR_MISMATCH)) << "in a later call";
}

CONFORMANCE_TEST(DIS_1, DifferentOperations, .fewest_ranks = 2) {
  Compare(rank, {PLAIT_ALLREDUCE}, {PLAIT_ALLGATHER}, {"allreduce", "allgather"});
  Compare(rank, {PLAIT_BROADCAST}, {PLAIT_REDUCE}, {"broadcast", "reduce"});
  Compare(rank, {PLAIT_ALLTOALLV}, {PLAIT_ALLTOALL}, {"alltoallv", "alltoall #"});
}

CONFORMANCE_TEST(DIS_1, StrictCheckTellsASenderAtOnce, .fewest_ranks = 2, .most_ranks = 2) {
  for (const plait_kind kind : {PLAIT_BROADCAST, PLAIT_SCATTER, PLAIT_REDUCE, PLAIT_GATHER}) {
    const Group group = rank.world().Subgroup({0, 1}, {.options = "check=strict"});
    const Exercise exercise(group, {kind, 100, rank.number() == 0 ? PLAIT_FLOAT32 : PLAIT_INT32});
    EXPECT_TRUE(FailsWith([&] { group.Run(exercise.op()); }, PLAIT_ERROR_MISMATCH))
        << "with check=strict, in a " << Describe(exercise.spec()) << " whose type differs by rank";
  }
}

CONFORMANCE_TEST(DIS_2, DifferentTypes, .fewest_ranks = 2) {
  Compare(rank, {.type = PLAIT_FLOAT32}, {.type = PLAIT_INT32}, {"100 float32", "100 int32"});
  Compare(rank, {PLAIT_BROADCAST, 100, PLAIT_INT16}, {PLAIT_BROADCAST, 50, PLAIT_INT32},
          {"100 int16", "50 int32"});
}

CONFORMANCE_TEST(DIS_3, DifferentCounts, .fewest_ranks = 2) {
  for (const uint64_t odd : {0, 101, 500000}) {
    for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_GATHER}) {
      Compare(rank, {kind, 100}, {kind, odd},
              {"(100 float32", "(" + std::to_string(odd) + " float32"});
    }
  }
}

CONFORMANCE_TEST(DIS_4, DifferentReductions, .fewest_ranks = 2) {
  Compare(rank, {.reduction = PLAIT_SUM}, {.reduction = PLAIT_MAX}, {"sum", "max"});
  Compare(rank, {.scale = 0.5}, {.scale = 0.25}, {"scale 0.5", "scale 0.25"});
}

CONFORMANCE_TEST(DIS_5, DifferentRoots, .fewest_ranks = 2) {
  for (const plait_kind kind : {PLAIT_BROADCAST, PLAIT_REDUCE}) {
    Compare(rank, {.kind = kind, .root = 0}, {.kind = kind, .root = 1}, {"root 0", "root 1"});
  }
}

CONFORMANCE_TEST(DIS_6, DifferentVariableCounts, .fewest_ranks = 2) {
  for (const plait_kind kind :
       {PLAIT_ALLGATHERV, PLAIT_GATHERV, PLAIT_SCATTERV, PLAIT_REDUCE_SCATTERV, PLAIT_ALLTOALLV}) {
    const Group group = rank.world().Subgroup(Range(0, rank.size()));
    const Exercise exercise(group, {kind, rank.number() == rank.size() - 1 ? 4000U : 200U});
    EXPECT_TRUE(Disagrees(rank, group, exercise, {"counts of", "#1", " elements"}))
        << "in " << plait_name_format(PLAIT_KINDS, kind) << " with counts that differ by rank";
  }
}

CONFORMANCE_TEST(DIS_7, RefusedCallUsesUpItsNumber, .fewest_ranks = 2) {
  const Group& world = rank.world();
  if (rank.number() == rank.size() - 1) {
    EXPECT_TRUE(FailsWith([&] { world.Run(Placed(Allreduce<float>(nullptr, nullptr, 100))); },
                          PLAIT_ERROR_INVALID));
  }
  EXPECT_TRUE(Disagrees(rank, world, Exercise(world, {}), {"#1", "#2", "refused"}));
}

CONFORMANCE_TEST(DIS_7, SplitIsACollectiveOfItsOwn, .fewest_ranks = 2, .most_ranks = 2) {
  for (const bool after_refusal : {false, true}) {
    const Group group = rank.world().Subgroup({0, 1});
    const Exercise allgather(group, {PLAIT_ALLGATHER, 8, PLAIT_BYTE});
    const auto call = [&] {
      if (rank.number() == 0 && !after_refusal) group.Run(allgather.op());
      if (rank.number() == 0)
        EXPECT_TRUE(FailsWith([&] { group.Split(-5, 0); }, PLAIT_ERROR_INVALID));
      group.Split(0, 0);
    };
    EXPECT_TRUE(FailsWith(call, PLAIT_ERROR_MISMATCH,
                          {"split #1", after_refusal ? "split #2" : "allgather #1"}));
  }
}

CONFORMANCE_TEST(DIS_8, DifferentSettings, .fewest_ranks = 2) {
  GroupConfig config = rank.config();
  config.options += rank.number() == rank.size() - 1 ? ",piece_bytes=8K" : ",piece_bytes=4K";
  EXPECT_TRUE(FailsWith([&] { Group::Create(config); }, PLAIT_ERROR_MISMATCH,
                        {"piece_bytes=8192", "piece_bytes=4096", Named(rank.size() - 1)}));
}

}  // namespace
}  // namespace plait::conformance
