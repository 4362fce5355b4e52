// Growing a group when all goes well, and the calls that are refused.
#include <cstdlib>

#include "core/group/test_growth.h"

namespace plait::testing {
namespace {

TEST_P(Growth, ReplacementsBringBackEveryRankInAnyOrder) {
  const Signal shrunk;
  const Signal one_is_back;
  const auto finish = [&](const Group& group, int name) {
    if (group.rank() == 0) one_is_back.Give();
    EXPECT_THAT(Names(group, name), ElementsAre(1, 12, 3));
    EXPECT_THAT(Names(Grown(group), name), ElementsAre(10, 1, 12, 3));
  };
  StartJob(4, [&](const Group& world, int rank) {
    if (rank % 2 == 0) std::raise(SIGKILL);
    const Group survivors = Shrunk(world);
    if (rank == 1) shrunk.Give();
    const Group grown = Grown(survivors);
    EXPECT_EQ(world.Translate(3, grown), 2);
    EXPECT_EQ(grown.Translate(1, world), std::nullopt);
    EXPECT_NE(grown.Key(), survivors.Key());
    finish(grown, rank);
  });
  shrunk.Take();
  Start([&] { finish(Join(2), 12); });
  one_is_back.Take();
  Start([&] { EXPECT_THAT(Names(Join(0), 10), ElementsAre(10, 1, 12, 3)); });
}

TEST_P(Growth, ANewcomerMayComeBeforeTheJobAndTakesItsBackendAndOptions) {
  Start([&] {
    const Group group = Join();
    EXPECT_EQ(group.backend(), "example");
    EXPECT_THAT(Names(group, 9), ElementsAre(0, 1, 9));
  });
  StartJob(2, [&](const Group& world, int rank) { Names(Grown(world), rank); },
           {.backend = "example", .options = "small_bytes=1K"});
}

TEST_P(Growth, AReplacementGetsItsNumberBackFromAProcessThatTookAny) {
  const Signal lent;
  StartJob(3, [&](const Group& world, int rank) {
    if (rank == 1) std::raise(SIGKILL);
    const Group survivors = Shrunk(world);
    if (rank == 0) lent.Give();
    const Group grown = Grown(survivors);
    EXPECT_THAT(Names(grown, rank), ElementsAre(0, 9, 2));
    if (rank == 0) lent.Give();
    Names(Grown(grown), rank);
  });
  lent.Take();
  Start([&] {
    const Group group = Join();
    Names(group, 9);
    Names(Grown(group), 9);
  });
  lent.Take();
  Start([&] { EXPECT_THAT(Names(Join(1), 11), ElementsAre(0, 11, 2, 9)); });
}

TEST_P(Growth, WhatIsPendingInTheParentGoesOn) {
  Start([&] { Join().Barrier(); });
  StartJob(2, [&](const Group& world, int rank) {
    int value = rank == 0 ? 5 : 0;
    std::optional<Request> receive;
    if (rank == 1) receive = world.Post(Recv(&value, 1, 0));
    const Group grown = Grown(world);
    grown.Barrier();
    rank == 0 ? world.Run(Send(&value, 1, 1)) : receive->Wait();
    EXPECT_EQ(value, 5);
    world.Barrier();
    EXPECT_EQ(world.Waiting(40s), 0);
    EXPECT_TRUE(FailsWith([&] { (void)world.Admit(); }, PLAIT_ERROR_INVALID, {"succeeded"}));
    EXPECT_TRUE(FailsWith([&] { world.Shrink(); }, PLAIT_ERROR_INVALID, {"succeeded"}));
  });
}

TEST_P(Growth, TheHalvesOfAWorldMergeAndGoOnListening) {
  const Signal merged;
  const std::string elsewhere = "file://" + FreshPath();
  for (int rank = 0; rank < 5; ++rank) {
    Start([&] {
      const Group world =
          Group::Create({.timeout = 40s, .rendezvous = elsewhere, .rank = rank, .size = 5});
      const bool listens = rank % 2 == 1;
      const Group half = world.Split(static_cast<int>(listens), 0);
      if (listens) half.Listen({.name = "world", .rendezvous = url});
      const Group whole = listens ? Grown(half, 3) : half.Merge({.rendezvous = url});
      EXPECT_THAT(Names(whole, rank), ElementsAre(1, 3, 0, 2, 4));
      EXPECT_EQ(world.Translate(4, whole), 4);
      if (listens) return;
      const Group rest = Shrunk(whole);
      if (rank == 0) merged.Give();
      Names(Grown(rest), rank);
    });
  }
  merged.Take();
  Start([&] { EXPECT_THAT(Names(Join(), 9), ElementsAre(9, 0, 2, 4)); });
}

TEST_P(Growth, AMergeThatNobodyAdmitsLeavesTheGroupWhole) {
  StartJob(3, [&](const Group& world, int rank) {
    EXPECT_TRUE(FailsWith([&] { world.Merge({.name = "other", .timeout = 1s, .rendezvous = url}); },
                          PLAIT_ERROR_TIMEOUT, {"no group listens there as \"other\""}));
    EXPECT_TRUE(FailsWith([&] { world.Merge({.rendezvous = url}); }, PLAIT_ERROR_INVALID,
                          {"this very group"}));
    EXPECT_FALSE(world.Admit());
    EXPECT_THAT(Names(world, rank), ElementsAre(0, 1, 2));
  });
}

TEST_P(Growth, AProcessThatDoesNotFitIsToldWhyAndNeverWaits) {
  const Signal refused;
  setenv("PLAIT_JOB_SECRET", "right", 1);
  setenv("PLAIT_JOB_ID", "ours", 1);
  StartJob(2, [&](const Group& world, int /*rank*/) {
    refused.Take();
    EXPECT_EQ(world.Waiting(), 0);
    EXPECT_FALSE(world.Admit());
  });
  Start([&] {
    const auto refuses = [&](int rank, const GroupConfig& config, const std::string& words) {
      EXPECT_TRUE(FailsWith([&] { Join(rank, config); }, PLAIT_ERROR_MISMATCH, {words}));
    };
    refuses(1, {}, "rank 1 is a running member");
    refuses(2, {.backend = "example"}, "this process has the backend example");
    refuses(2, {.options = "check=off"}, "the group has check=on but this process has check=off");
    setenv("PLAIT_JOB_ID", "theirs", 1);
    refuses(2, {}, "another job listens there: its id is \"ours\"");
    setenv("PLAIT_JOB_SECRET", "wrong", 1);
    refuses(2, {}, "no secret in common");
    refused.Give(2);
  });
  unsetenv("PLAIT_JOB_SECRET");
  unsetenv("PLAIT_JOB_ID");
}

TEST_P(Growth, ASecondGroupCannotTakeTheAddressUntilTheFirstHasEnded) {
  const Signal listening;
  const Signal tried;
  const Signal ended;
  StartJob(1, [&](Group world, int /*rank*/) {
    listening.Give();
    tried.Take();
    world = Group(nullptr);
    ended.Give();
  });
  listening.Take();
  Start([&] {
    const Group second = Group::Create({.rendezvous = url, .size = 1});
    EXPECT_TRUE(FailsWith([&] { second.Listen(); }, PLAIT_ERROR_MISMATCH, {"already listens"}));
    tried.Give();
    ended.Take();
    second.Listen();
  });
}

TEST_P(Growth, MisuseIsRefused) {
  StartJob(2, [&](const Group& world, int rank) {
    world.Listen();
    EXPECT_TRUE(FailsWith([&] { world.Listen({.name = "other"}); }, PLAIT_ERROR_INVALID,
                          {"already listens"}));
    const Group part = world.Subgroup({0, 1});
    EXPECT_TRUE(FailsWith([&] { (void)part.Admit(); }, PLAIT_ERROR_INVALID, {"does not listen"}));
    EXPECT_TRUE(FailsWith([&] { part.Listen({.rendezvous = "tcp://127.0.0.1:0"}); },
                          PLAIT_ERROR_INVALID, {"port 0"}));
    EXPECT_TRUE(FailsWith([&] { Join(-2); }, PLAIT_ERROR_INVALID, {"rank is -2"}));
    EXPECT_TRUE(FailsWith([&] { Join(2, {.options = "start_timeout_ms=50"}); }, PLAIT_ERROR_TIMEOUT,
                          {"after 50 ms"}));
    int32_t value = 0;
    EXPECT_TRUE(FailsWith(
        [&] { rank == 0 ? (void)world.Admit() : (void)world.Run(Allreduce(&value, &value, 1)); },
        PLAIT_ERROR_MISMATCH, {"rank 0 called admit #"}));
  });
}

INSTANTIATE_TEST_SUITE_P(Stores, Growth, ::testing::Values("tcp", "file"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace plait::testing
