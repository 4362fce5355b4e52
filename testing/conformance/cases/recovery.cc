#include <future>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

::testing::AssertionResult HasMembers(const Group& group, const Group& world,
                                      const std::vector<int32_t>& expected) {
  std::vector<int32_t> members(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    members[rank] = group.Translate(rank, world).value_or(-1);
  }
  if (members == expected) return IsUsable(group);
  return ::testing::AssertionFailure()
         << "after a shrink the members are " << assertions::Text(members) << " but should be "
         << assertions::Text(expected);
}

CONFORMANCE_TEST(REC_1, AbortEndsEveryRequestFromAnyThread, .fewest_ranks = 2) {
  const Group& world = rank.world();
  rank.StoreBarrier("created");
  if (rank.number() == 0) {
    const Exercise exercise(world, {.count = kMiB});
    const Message in = Message::From(0, 1, kMiB);
    std::vector<Request> requests =
        world.PostBatch(std::array{in.op(), exercise.op(), exercise.op()});
    auto aborter = std::async(std::launch::async, [&] { world.Abort("on purpose"); });
    for (Request& request : requests) {
      EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_ABORTED, {"on purpose"}))
          << "when its group was aborted";
    }
    aborter.get();
    EXPECT_TRUE(FailsWith([&] { world.Run(in.op()); }, PLAIT_ERROR_ABORTED)) << "in a later call";
  }
  // The abort needed no help from the other ranks. They learn of it at their next call.
  rank.StoreBarrier("aborted");
  EXPECT_TRUE(FailsWith(
      [&] {
        for (int call = 0; call < 3; ++call) world.Run(Exercise(world, {.count = kMiB}).op());
      },
      PLAIT_ERROR_ABORTED, {"rank 0 aborted", "on purpose"}));
}

CONFORMANCE_TEST(REC_2, ShrinkAfterTheStoreHostDies, .fewest_ranks = 2) {
  std::optional<Store> store;
  if (rank.number() == 0) {
    rank.SetKey("url", store.emplace(Store::Serve("tcp://" + rank.first_host() + ":0")).url());
  }
  if (rank.number() != 0) store = Store::Open(rank.WaitForKey("url"));
  GroupConfig config = rank.config();
  config.store = &*store;
  const Group world = Group::Create(config);
  rank.StoreBarrier("created");
  if (rank.number() == 0) rank.Die();
  EXPECT_TRUE(FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_PEER_LOST, {"rank 0 died"}));
  EXPECT_TRUE(HasMembers(world.Shrink(), world, Range(1, rank.size())));
}

CONFORMANCE_TEST(REC_3, SecondDeathDuringAShrink, .fewest_ranks = 3) {
  const Group& world = rank.world();
  const int last = rank.size() - 1;
  rank.StoreBarrier("created");
  if (rank.number() == last) rank.Die();
  EXPECT_TRUE(FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_PEER_LOST));
  rank.SetKey("shrinking " + std::to_string(rank.number()));
  if (rank.number() == 0) {
    for (int other = 1; other < last; ++other)
      rank.WaitForKey("shrinking " + std::to_string(other));
    rank.Die();
  }
  EXPECT_TRUE(HasMembers(world.Shrink(), world, Range(1, last)));
}

CONFORMANCE_TEST(REC_3, ShrinkReachesARankThatIsCreatingASubgroup, .fewest_ranks = 3,
                 .most_ranks = 4) {
  const Group& world = rank.world();
  const int last = rank.size() - 1;
  rank.StoreBarrier("created");
  if (rank.number() == last) rank.Die();
  EXPECT_TRUE(
      FailsWith([&] { rank.number() == 0 ? void(world.Subgroup({0, 1})) : world.Barrier(); },
                PLAIT_ERROR_PEER_LOST, {Named(last) + " died"}));
  EXPECT_TRUE(HasMembers(world.Shrink(), world, Range(0, last)));
}

CONFORMANCE_TEST(REC_4, ShrinkWithNobodyLostRenewsTheGroup, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const Exercise mistaken(world, {.count = rank.number() == 0 ? 0U : 1U});
  EXPECT_EQ(plait_group_run(world.get(), &mistaken.op(), nullptr), PLAIT_ERROR_MISMATCH)
      << "an allreduce whose count differs by rank did not fail as a mismatch";
  const Group renewed = world.Shrink();
  EXPECT_TRUE(HasMembers(renewed, world, Range(0, rank.size())));
  rank.StoreBarrier("renewed");
  EXPECT_TRUE(HasMembers(renewed.Shrink(), world, Range(0, rank.size())));
  EXPECT_TRUE(HasMembers(world.Shrink(), world, Range(0, rank.size()))) << "in a second shrink";
}

CONFORMANCE_TEST(REC_5, MajorityLeavesAStoppedRankOut, .fewest_ranks = 3, .most_ranks = 4) {
  const Group& world = rank.world();
  rank.StoreBarrier("created");
  if (rank.number() == 0) {
    rank.Stop();
    EXPECT_TRUE(FailsWith([&] { world.Shrink(); }, PLAIT_ERROR_NOT_MEMBER, {"without this one"}));
    return;
  }
  rank.WaitForKey("stopped 0");
  EXPECT_TRUE(
      HasMembers(world.Shrink({.timeout = rank.ShortTimeout()}), world, Range(1, rank.size())));
  rank.Resume(0);
}

CONFORMANCE_TEST(REC_5, MinorityCannotShrink, .fewest_ranks = 2) {
  const Group& world = rank.world();
  rank.StoreBarrier("created");
  if (rank.number() == 0) {
    EXPECT_TRUE(
        FailsWith([&] { world.Shrink({.timeout = 50ms}); }, PLAIT_ERROR_TIMEOUT, {"majority"}));
  }
  rank.StoreBarrier("refused");
  EXPECT_TRUE(HasMembers(world.Shrink(), world, Range(0, rank.size())));
}

}  // namespace
}  // namespace plait::conformance
