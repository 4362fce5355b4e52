// Growing a group while newcomers and members die, stop or fail.
#include <thread>

#include "core/group/test_growth.h"

namespace plait::testing {
namespace {

GroupConfig Hooked() { return {.backend = "hooked"}; }

plait_status Die() { return std::raise(SIGKILL); }

TEST_P(Growth, ANewcomerThatDiesOrFailsInSetUpLeavesTheMembersTogether) {
  const Signal next;
  StartJob(
      3,
      [&](Group group, int rank) {
        for (int newcomer = 0; newcomer < 2; ++newcomer) {
          group = Grown(group);
          EXPECT_THAT(Names(group, rank), ElementsAre(0, 1, 2));
          if (rank == 0) next.Give();
        }
        Names(Grown(group), rank);
      },
      Hooked());
  Start([&] { on_open = Die, Join(); });
  next.Take();
  Start([&] {
    on_open = [] { return PLAIT_ERROR_SYSTEM; };
    EXPECT_TRUE(FailsWith([&] { Join(); }, PLAIT_ERROR_SYSTEM, {"no link"}));
  });
  next.Take();
  Start([&] { EXPECT_THAT(Names(Join(), 9), ElementsAre(0, 1, 2, 9)); });
}

TEST_P(Growth, ANewcomerTriesAgainAfterAnotherDiedBesideIt) {
  StartJob(
      2,
      [&](const Group& world, int rank) {
        const Group again = Grown(world, 2);
        EXPECT_EQ(again.size(), 2);
        Names(Grown(again), rank);
      },
      Hooked());
  Start([&] { on_open = Die, Join(); });
  Start([&] { EXPECT_THAT(Names(Join(), 9), ElementsAre(0, 1, 9)); });
}

TEST_P(Growth, ANewcomerTriesAgainAfterRankZeroDiedAdmittingIt) {
  StartJob(
      3,
      [&](const Group& world, int rank) {
        if (rank == 0) on_open = Die;
        const Group survivors = Grown(world);
        EXPECT_THAT(Names(survivors, rank), ElementsAre(1, 2));
        Names(Grown(survivors), rank);
      },
      Hooked());
  Start([&] { EXPECT_THAT(Names(Join(), 9), ElementsAre(9, 1, 2)); });
}

TEST_P(Growth, AStoppedNewcomerHoldsTheMembersOnlyBriefly) {
  const Signal waits;
  const Signal stopped;
  const Signal passed_over;
  const pid_t newcomer = Start([&] {
    on_open = [first = true]() mutable {
      return std::exchange(first, false) ? std::raise(SIGSTOP) : 0;
    };
    EXPECT_THAT(Names(Join(), 9), ElementsAre(0, 1, 9));
  });
  StartJob(
      2,
      [&](const Group& world, int rank) {
        AwaitWaiting(world);
        waits.Give();
        stopped.Take();
        EXPECT_FALSE(world.Admit());
        passed_over.Give();
        const Group again = Grown(world, 1, 700ms);
        EXPECT_EQ(again.size(), 2);
        passed_over.Give();
        Names(Grown(again), rank);
      },
      Hooked());
  waits.Take(), waits.Take();
  kill(newcomer, SIGSTOP);
  AwaitStop(newcomer);
  stopped.Give(2);
  // First it is stopped while it waits, and then as it sets the group up.
  for (int stop = 0; stop < 2; ++stop) {
    passed_over.Take(), passed_over.Take();
    if (stop == 1) AwaitStop(newcomer);
    kill(newcomer, SIGCONT);
  }
}

TEST_P(Growth, AMemberThatShrinksEndsUpWithThoseThatAdmit) {
  Start([&] { EXPECT_THAT(Names(Join(), 9), ElementsAre(0, 1, 2, 9)); });
  StartJob(3, [&](const Group& world, int rank) {
    AwaitWaiting(world);
    Group next(nullptr);
    try {
      next = rank == 2 ? world.Shrink() : world.Admit();
    } catch (const Error&) {
      next = world.Shrink();
    }
    EXPECT_THAT(Names(next, rank), ElementsAre(0, 1, 2));
    Names(Grown(next), rank);
  });
}

// It still runs, and so still answers newcomers and, over TCP, holds the port.
TEST_P(Growth, ARankZeroThatWasLeftOutMisleadsNobodyAndCanComeBack) {
  const Signal grown;
  Start([&] {
    const Group group = Join(5);
    EXPECT_THAT(Names(group, 5), ElementsAre(1, 2, 5));
    grown.Give();
    Names(Grown(group), 5);
  });
  StartJob(3, [&](const Group& world, int rank) {
    AwaitWaiting(world);
    world.Barrier();
    if (rank == 0) {
      grown.Take();
      EXPECT_ANY_THROW((void)world.Admit());
      EXPECT_TRUE(FailsWith([&] { world.Shrink(); }, PLAIT_ERROR_NOT_MEMBER));
      EXPECT_THAT(Names(Join(0), 0), ElementsAre(0, 1, 2, 5));
      return;
    }
    const Group majority = Shrunk(world, 500ms).Shrink({.timeout = 40s});
    const Group larger = Grown(majority);
    Names(larger, rank);
    Names(Grown(larger), rank);
  });
}

TEST_P(Growth, AGroupThatLosesAMemberAsItMergesStaysTogether) {
  StartJob(
      2,
      [&](const Group& world, int rank) {
        const Group again = Grown(world, 3);
        EXPECT_EQ(again.size(), 2);
        Names(Grown(again, 2), rank);
      },
      Hooked());
  const std::string elsewhere = "file://" + FreshPath();
  for (int rank = 0; rank < 3; ++rank) {
    Start([&] {
      const Group world =
          Group::Create({.timeout = 40s, .rendezvous = elsewhere, .rank = rank, .size = 3});
      if (rank == 0) on_open = Die;
      EXPECT_TRUE(FailsWith([&] { world.Merge({.rendezvous = url}); }, PLAIT_ERROR_PEER_LOST));
      const Group merged = world.Shrink().Merge({.rendezvous = url});
      EXPECT_THAT(Names(merged, 10 + rank), ElementsAre(0, 1, 11, 12));
    });
  }
}

TEST_P(Growth, AnAbortEndsAnAdmissionAndAShrinkKeepsTheMembersTogether) {
  const Signal opening;
  const Signal aborted;
  const Signal both_aborted;
  Start([&] {
    on_open = [&, first = true]() mutable {
      if (std::exchange(first, false))
        opening.Give(2), aborted.Take(), aborted.Take(), both_aborted.Give(2);
      return PLAIT_OK;
    };
    EXPECT_THAT(Names(Join(), 9), ElementsAre(0, 1, 9));
  });
  StartJob(
      2,
      [&](const Group& world, int rank) {
        std::jthread admits(
            [&] { EXPECT_TRUE(FailsWith([&] { Grown(world); }, PLAIT_ERROR_ABORTED)); });
        opening.Take();
        world.Abort();
        aborted.Give();
        both_aborted.Take();
        const Group survivors = world.Shrink();
        EXPECT_THAT(Names(survivors, rank), ElementsAre(0, 1));
        Names(Grown(survivors), rank);
      },
      Hooked());
}

TEST_P(Growth, AShrinkOutlastsAStrayCallerAtThePlugin) {
  const Signal here;
  StartJob(
      3,
      [&](const Group& world, int rank) {
        on_open = [&, first = true]() mutable {
          return rank == 1 && std::exchange(first, false) ? PLAIT_ERROR_PEER_LOST : PLAIT_OK;
        };
        if (rank == 0) {
          here.Take(), here.Take();
        } else {
          here.Give();
          EXPECT_ANY_THROW(world.Barrier());
        }
        EXPECT_THAT(Names(world.Shrink(), rank), ElementsAre(0, 1, 2));
      },
      Hooked());
}

TEST_P(Growth, AShrinkThatFailedGoesOnWhereItStoppedAndNeverAlone) {
  const Signal here;
  const Signal left;
  StartJob(
      3,
      [&](Group world, int rank) {
        on_open = [&, first = true]() mutable {
          return rank == 1 && std::exchange(first, false) ? PLAIT_ERROR_SYSTEM : PLAIT_OK;
        };
        rank == 0 ? (here.Take(), here.Take()) : here.Give();
        if (rank != 0) EXPECT_ANY_THROW(world.Barrier());
        EXPECT_TRUE(FailsWith([&] { world.Shrink(); }, PLAIT_ERROR_SYSTEM, {"no link"}));
        if (rank == 2) {
          left.Take(), left.Take();
          EXPECT_TRUE(FailsWith([&] { world.Shrink(); }, PLAIT_ERROR_NOT_MEMBER));
          return;
        }
        EXPECT_THAT(Names(world.Shrink({.timeout = 1s}), rank), ElementsAre(0, 1));
        if (rank == 0) EXPECT_TRUE(FailsWith([&] { world.Shrink(); }, PLAIT_ERROR_PEER_LOST));
        world = Group(nullptr);
        left.Give();
      },
      Hooked());
}

TEST_P(Growth, AnAbortEndsAMerge) {
  const Signal counted;
  const Signal ended;
  StartJob(1, [&](const Group& world, int /*rank*/) {
    AwaitWaiting(world, 2);
    counted.Give();
    ended.Take(), ended.Take();
    EXPECT_FALSE(world.Admit());
  });
  const std::string elsewhere = "file://" + FreshPath();
  for (int rank = 0; rank < 2; ++rank) {
    Start([&] {
      const Group world =
          Group::Create({.timeout = 40s, .rendezvous = elsewhere, .rank = rank, .size = 2});
      const std::jthread aborts([&] {
        if (rank == 1) counted.Take(), world.Abort("enough");
      });
      EXPECT_TRUE(
          FailsWith([&] { world.Merge({.rendezvous = url}); }, PLAIT_ERROR_ABORTED, {"enough"}));
      ended.Give();
      EXPECT_EQ(world.Shrink().size(), 2);
    });
  }
}

}  // namespace
}  // namespace plait::testing
