// The tests whose calls are drawn from the seed. The coordinator shrinks their failures.
#include "testing/conformance/drawn/caller.h"
#include "testing/conformance/generator/covering.h"
#include "testing/conformance/generator/space.h"
#include "testing/conformance/generator/sweep.h"
#include "testing/conformance/process/usage.h"

namespace plait::conformance {
namespace {

void OnTheWorld(Rank& rank, const std::vector<Draw>& draws) {
  const Group& world = rank.world();
  ASSERT_TRUE(DrawsWork(rank, world, draws));
  // Gives a backend that wrongly kept the last call's buffers the chance to touch them.
  world.Barrier();
}

// Runs on a subgroup, so that whatever the calls leak shows once the subgroup is destroyed.
void CallCombinations(Rank& rank, std::optional<plait_kind> only) {
  // A library may open a few descriptors when it first meets a size or a kind of memory, and keep
  // them.
  constexpr size_t kKeptDescriptors = 8;
  const auto subgroup = [&] { return rank.world().Subgroup(Range(0, rank.size())); };
  ASSERT_TRUE(IsUsable(subgroup()));
  const size_t descriptors = ListDescriptors().size();
  ASSERT_TRUE(DrawsWork(rank, subgroup(), DrawCombinations(rank.campaign(), only)));
  rank.StoreBarrier("all have destroyed the group");
  const size_t left = ListDescriptors().size();
  if (left <= descriptors + kKeptDescriptors) return;
  rank.NoteBrokenRequirement("GRP-9");
  ADD_FAILURE() << "a group that made calls of every type and size was destroyed, and left "
                << left - descriptors << " descriptors open";
}

void AtEverySize(Rank& rank, std::initializer_list<plait_kind> kinds) {
  std::vector<Draw> draws;
  for (const plait_kind kind : kinds) {
    std::ranges::copy(DrawSweep(rank.campaign(), kind), std::back_inserter(draws));
  }
  OnTheWorld(rank, draws);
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

CONFORMANCE_TEST(P2P_1, SendCombinations, .fewest_ranks = 2, .drawn = true) {
  CallCombinations(rank, PLAIT_SEND);
}
CONFORMANCE_TEST(COL_13, Combinations, .drawn = true) { CallCombinations(rank, {}); }

CONFORMANCE_TEST(COL_13, OneCase, .drawn = true, .only = Only::kForACase) {
  OnTheWorld(rank, {{rank.group(), rank.only_case()}});
}

// Draws up to eight calls, which will be pending at once.
std::vector<Spec> DrawCalls(Campaign campaign, int ranks, Random& random) {
  campaign.groups = {ranks};
  const Space space(campaign);
  std::vector<Spec> specs(random.OneOf(std::array{1, 1, 1, 2, 3, 8}));
  for (Spec& spec : specs) {
    spec = space.Any(std::max<uint64_t>(16 * kMiB / specs.size() / ranks, 2), random).spec;
  }
  return specs;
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
      const Group& group = subgroup ? *subgroup : world;
      for (uint64_t turn = 0; turn < 32; ++turn) {
        ASSERT_TRUE(CallsWork(rank, group, DrawCalls(rank.campaign(), group.size(), random),
                              round * 32 + turn));
      }
    }
    ASSERT_TRUE(rank.ProcessIsUnchanged());
    const Values<int32_t> in_time({std::chrono::steady_clock::now() < end ? 1 : 0});
    world.Run(Placed(Allreduce(in_time.data(), more.data(), 1, PLAIT_MIN)));
  }
}

}  // namespace
}  // namespace plait::conformance
