// Ranks that die. The timeouts are long, so a test passes only if the death itself is noticed.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "testing/conformance/cases/support.h"
#include "tools/support/child.h"

namespace plait::conformance {
namespace {

::testing::AssertionResult NamesTheDead(const std::function<void()>& call, int victim) {
  return FailsWith(call, PLAIT_ERROR_PEER_LOST, {Named(victim) + " died"});
}

// Every rank has a working group before `victim` goes.
const Group& WorldThenDeath(Rank& rank, int victim) {
  EXPECT_TRUE(IsUsable(rank.world()));
  rank.StoreBarrier("ready");
  if (rank.number() == victim) rank.Die();
  return rank.world();
}

void DeathBetweenCalls(Rank& rank, int victim) {
  const Group& world = WorldThenDeath(rank, victim);
  const Exercise exercise(world, {});
  EXPECT_TRUE(NamesTheDead([&] { world.Run(exercise.op()); }, victim));
  EXPECT_TRUE(NamesTheDead([&] { world.Barrier(); }, victim)) << "in a later call";
}

CONFORMANCE_TEST(DTH_1, RankZeroDiesBetweenCalls, .fewest_ranks = 2) { DeathBetweenCalls(rank, 0); }
CONFORMANCE_TEST(DTH_1, LastRankDiesBetweenCalls, .fewest_ranks = 2) {
  DeathBetweenCalls(rank, rank.size() - 1);
}

CONFORMANCE_TEST(DTH_2, DeathDuringALargeCollective, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const int victim = rank.size() / 2;
  const Exercise exercise(world, {.count = 4 * kMiB});
  rank.StoreBarrier("ready");
  if (rank.number() == victim) {
    // When the first of the three calls completes, every rank is in the middle of the second.
    std::vector<Request> requests = world.PostBatch(std::vector(3, exercise.op()));
    requests[0].Wait();
    requests[1].WaitFor(1ms);
    rank.Die();
  }
  EXPECT_TRUE(NamesTheDead(
      [&] {
        for (int call = 0; call < 4; ++call) {
          world.Run(exercise.op());
          EXPECT_TRUE(exercise.Verify());
        }
      },
      victim));
}

CONFORMANCE_TEST(DTH_2, DeathDuringLargeTransfers, .fewest_ranks = 2, .most_ranks = 3) {
  const Group& world = rank.world();
  constexpr uint64_t kBytes = 32 * kMiB;
  const int self = rank.number();
  const Message in = Message::From(self, self == 0 ? rank.size() - 1 : 0, kBytes);
  const Message out = Message::To(self, self == 0 ? 1 : 0, kBytes);
  const Op own = self == 1 ? in.op() : out.op();
  std::optional<Request> first;
  if (self != 0) first = world.Post(own);
  rank.StoreBarrier("ready");
  if (self == 0) {
    std::vector<Op> ops{out.op()};
    if (rank.size() == 3) ops.push_back(in.op());
    world.PostBatch(ops).front().WaitFor(1ms);
    rank.Die();
  }
  // The first call may still succeed. The second is a receive, which must wait; a send might not.
  EXPECT_TRUE(NamesTheDead(
      [&] {
        if (first) first->Wait();
        world.Run(Message::From(self, 0, 8).op());
      },
      0));
}

CONFORMANCE_TEST(DTH_3, DeathDuringCreation, .fewest_ranks = 2) {
  const Group& world = rank.world();
  rank.SetKey("creating " + std::to_string(rank.number()));
  if (rank.number() == 0) {
    for (int other = 1; other < rank.size(); ++other) {
      rank.WaitForKey("creating " + std::to_string(other));
    }
    rank.Die();
  }
  EXPECT_TRUE(NamesTheDead([&] { world.Subgroup(Range(0, rank.size())); }, 0));
}

CONFORMANCE_TEST(DTH_4, CleanExitIsNamed, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const int leaver = rank.size() - 1;
  // Calls that the rank completed before it left must still succeed on every rank.
  EXPECT_TRUE(Works(world, {.kind = PLAIT_BROADCAST, .count = kMiB, .root = leaver}));
  if (rank.number() == leaver) rank.Exit();
  EXPECT_TRUE(
      FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_PEER_LOST, {Named(leaver) + " exited"}));
}

CONFORMANCE_TEST(DTH_4, SenderMayLeaveAtOnce, .fewest_ranks = 2, .most_ranks = 2) {
  const Group& world = rank.world();
  const Message message = rank.number() == 0 ? Message::To(0, 1, 1000) : Message::From(1, 0, 1000);
  world.Run(message.op());
  EXPECT_TRUE(message.Verify());
  if (rank.number() == 0) return;
  EXPECT_TRUE(FailsWith([&] { world.Run(message.op()); }, PLAIT_ERROR_PEER_LOST, {"rank 0 left"}))
      << "in a receive from a rank that has left";
}

// The sleep is deliberate: it outlasts the core's grace period for a rank that has left.
CONFORMANCE_TEST(DTH_4, BufferedSendOutlivesItsSender, .fewest_ranks = 2, .most_ranks = 2) {
  std::optional<Group> group = Group::Create(rank.config());
  ASSERT_TRUE(PassesAround(*group, 8));
  const Message message = rank.number() == 0 ? Message::To(0, 1, 9000) : Message::From(1, 0, 9000);
  if (rank.number() == 0) {
    Request sent = group->Post(message.op());
    if (sent.WaitFor(50ms)) group.reset();
    rank.SetKey("sender", group ? "stays" : "has left");
    sent.Wait();
    return;
  }
  if (rank.WaitForKey("sender") == "has left") std::this_thread::sleep_for(700ms);
  group->Run(message.op());
  EXPECT_TRUE(message.Verify());
}

// The sender also has a message that it never receives. Closing a TCP socket with unread input
// drops what it has yet to send.
void SendAndLeave(Rank& rank, bool destroys) {
  std::optional<Group> group = Group::Create(rank.config());
  ASSERT_TRUE(PassesAround(*group, 8));
  constexpr uint64_t kCount = 40;
  const auto message = [&](uint64_t number) {
    return rank.number() == 0 ? Message::To(0, 1, 4000, number) : Message::From(1, 0, 4000, number);
  };
  if (rank.number() == 0) {
    // The sender leaves once its sends complete. Without buffering, that needs the receiver's help.
    for (uint64_t number = 0; number < kCount; ++number) {
      const Message out = message(number);
      Request sent = group->Post(out.op());
      if (!sent.WaitFor(50ms)) rank.SetKey("sender", "waits");
      sent.Wait();
    }
    rank.SetKey("sender", "is done");
    rank.WaitForKey("stray");
    if (!destroys) rank.Exit();
    return;
  }
  const Message stray = Message::To(1, 0, 8);
  const bool done = rank.WaitForKey("sender") == "is done";
  std::optional<Request> unread;
  if (done) unread.emplace(group->Post(stray.op(9))).WaitFor(50ms);
  // A plugin without peer isolation fails everything for a send that is left pending.
  const bool leaves = done && unread->Test();
  if (leaves) {
    rank.SetKey("stray");
    while (group->LostRanks().empty()) std::this_thread::sleep_for(1ms);
  }
  for (uint64_t number = 0; number < kCount; ++number) {
    const Message in = message(number);
    group->Run(in.op());
    ASSERT_TRUE(in.Verify());
  }
  if (!leaves) rank.SetKey("stray");
  group.reset();
}

CONFORMANCE_TEST(DTH_4, SendsOutliveAClosingWithUnreadInput, .needs = kTagged, .fewest_ranks = 2,
                 .most_ranks = 2, .where = Where::kHost) {
  SendAndLeave(rank, true);
}
CONFORMANCE_TEST(DTH_4, SendsOutliveAnExit, .needs = kTagged, .fewest_ranks = 2, .most_ranks = 2,
                 .where = Where::kHost) {
  SendAndLeave(rank, false);
}

CONFORMANCE_TEST(DTH_5, ForkedChildNeitherHarmsNorHides, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const SharedArray<int> memory = Allocate<int>(1);
  memory[0] = 42;
  const pid_t tidy_child = fork();
  if (tidy_child == 0) {
    const Op barrier(PLAIT_BARRIER);
    const plait_status status = plait_group_run(world.get(), &barrier, nullptr);
    plait_free(memory.get());
    plait_group_destroy(world.get());
    _exit(status);
  }
  int status = 0;
  ASSERT_EQ(waitpid(tidy_child, &status, 0), tidy_child)
      << "the forked child could not be waited for; the backend may have reaped it";
  ASSERT_TRUE(WIFEXITED(status)) << "a forked child that tidied up "
                                 << tools::DescribeStatus(status);
  EXPECT_EQ(WEXITSTATUS(status), PLAIT_ERROR_INVALID) << "a call in a forked child was not refused";
  EXPECT_EQ(memory[0], 42)
      << "a forked child freed its copy of plait_alloc memory, and the parent's changed";

  // This child outlives its parent, until the survivors have seen the death.
  if (rank.number() == 0 && fork() == 0) pause();
  DeathBetweenCalls(rank, 0);
}

CONFORMANCE_TEST(DTH_6, SurvivorsTransfersGoOn, .needs = PLAIT_CAPABILITY_PEER_ISOLATION,
                 .fewest_ranks = 3) {
  const int victim = rank.size() - 1;
  const int self = rank.number();
  const Message in = Message::From(self, (self + victim - 1) % victim, kMiB);
  const Message out = Message::To(self, (self + 1) % victim, kMiB);
  std::optional<Request> posted_before;
  if (self != victim) posted_before = rank.world().Post(in.op(9));
  const Group& world = WorldThenDeath(rank, victim);
  EXPECT_TRUE(NamesTheDead([&] { world.Barrier(); }, victim));
  EXPECT_TRUE(NamesTheDead([&] { world.Run(Message::From(self, victim, 8).op()); }, victim));
  EXPECT_TRUE(NamesTheDead([&] { world.Run(Message::To(self, victim, 8).op()); }, victim));
  world.Run(out.op(9));
  if (posted_before) posted_before->Wait();
  EXPECT_TRUE(in.Verify());
}

// The victim dies while it writes to every survivor, and while they are in a large collective.
// Failing those operations must not truncate or block the messages among the survivors.
CONFORMANCE_TEST(DTH_6, SurvivorsOutliveADeathInMidStream, .needs = PLAIT_CAPABILITY_PEER_ISOLATION,
                 .fewest_ranks = 3, .most_ranks = 4) {
  const Group& world = rank.world();
  const int victim = rank.size() - 1;
  const int self = rank.number();
  const Exercise exercise(world, {.count = 4 * kMiB});
  const Message stream = Message::To(self, 0, self == victim ? 16 * kMiB : 0);
  const Message from_victim = Message::From(self, victim, 16 * kMiB);
  const Message in = Message::From(self, (self + victim - 1) % victim, kMiB);
  const Message out = Message::To(self, (self + 1) % victim, kMiB);
  std::vector<Op> ops(2, exercise.op());
  for (int peer = 0; peer < victim; ++peer) {
    if (self == victim) ops.push_back(stream.op().Peer(peer));
    if (self == peer) ops.insert(ops.end(), {from_victim.op(), in.op(9)});
  }
  ASSERT_TRUE(IsUsable(world));
  rank.StoreBarrier("ready");
  std::vector<Request> requests = world.PostBatch(ops);
  rank.StoreBarrier("posted");
  if (self == victim) {
    requests.back().WaitFor(2ms);
    rank.Die();
  }
  EXPECT_TRUE(NamesTheDead([&] { world.Barrier(); }, victim));
  plait_request_wait(requests[2].get(), nullptr);
  world.Run(out.op(9));
  requests[3].Wait();
  EXPECT_TRUE(in.Verify());
}

// The victim leaves a large send behind, which a later receive must not be matched with.
CONFORMANCE_TEST(DTH_7, AnySourceHearsOfADeathOnce,
                 .needs = PLAIT_CAPABILITY_ANY_SOURCE | PLAIT_CAPABILITY_PEER_ISOLATION,
                 .fewest_ranks = 3, .most_ranks = 3) {
  const Message orphan = Message::To(0, 1, kMiB);
  std::optional<Request> abandoned;
  if (rank.number() == 0) abandoned = rank.world().Post(orphan.op(5));
  const Group& world = WorldThenDeath(rank, 0);
  if (rank.number() == 2) {
    rank.WaitForKey("told");
    world.Run(Message::To(2, 1, kMiB).op(5));
    return;
  }
  const Message in = Message::From(1, 2, kMiB);
  EXPECT_TRUE(NamesTheDead([&] { world.Run(in.op(7).Peer(PLAIT_ANY_SOURCE)); }, 0));
  rank.SetKey("told");
  EXPECT_EQ(world.Run(in.op(5).Peer(PLAIT_ANY_SOURCE)).source, 2)
      << "a receive from any source reports the wrong source";
  EXPECT_TRUE(in.Verify());
}

// Each rank waits on the next alone, and leaves when that fails.
CONFORMANCE_TEST(DTH_8, DeathIsNamedAlongAChain, .fewest_ranks = 3, .most_ranks = 3) {
  const Group& world = WorldThenDeath(rank, 2);
  EXPECT_TRUE(
      NamesTheDead([&] { world.Run(Message::From(rank.number(), rank.At(1), 8).op()); }, 2));
}

}  // namespace
}  // namespace plait::conformance
