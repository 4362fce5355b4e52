// Where NCCL blocks the host or a stream, and how that ends. The GPU and NCCL are simulated.
#include <thread>

#include "plugins/nccl/test_ranks.h"

namespace plait::testing {
namespace {

TEST(Stalls, FirstUseWaitsForThePeerButDoesNotBlockTheCaller) {
  const Signals signals;
  EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
    const Exercise first(world, {.salt = 1});
    const Exercise second(world, {.salt = 2});
    if (world.rank() == 1) signals.Wait("posted");
    std::vector<Request> requests = world.PostBatch(std::array{first.op(), second.op()});
    if (world.rank() == 0) {
      EXPECT_EQ(plait_request_wait_enqueued(requests[0].get(), 50, nullptr), PLAIT_PENDING);
      EXPECT_LE(Nccl().collectives, 1);
      signals.Set("posted");
    }
    conformance::WaitAll(std::move(requests));
    EXPECT_TRUE(first.Verify());
    EXPECT_TRUE(second.Verify());
  }));
}

TEST(Stalls, DeathEndsAFirstUse) {
  const Signals signals;
  EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
    if (world.rank() == 1) _exit(static_cast<int>(signals.Wait("called").size()));
    const Exercise exercise(world, {});
    Request request = world.Post(exercise.op());
    while (Nccl().collectives == 0) std::this_thread::yield();
    signals.Set("called");
    EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_PEER_LOST, {"rank 1"}));
  }));
}

// The caller's thread is then inside NCCL, and holds the group's lock.
TEST(Stalls, LaunchThatBlocksTimesOut) {
  EXPECT_TRUE(RunNccl(1, [](const Group& world) {
    const Exercise exercise(world, {});
    world.Run(exercise.op());
    Nccl().holds_launches = true;
    EXPECT_TRUE(
        FailsWith([&] { world.Run(Op(exercise.op()).Timeout(100ms)); }, PLAIT_ERROR_TIMEOUT));
  }));
}

TEST(Stalls, AbortEndsALaunchThatBlocks) {
  EXPECT_TRUE(RunNccl(1, [](const Group& world) {
    const Exercise exercise(world, {});
    world.Run(exercise.op());
    Nccl().holds_launches = true;
    const std::jthread aborter([&] {
      while (Nccl().collectives < 2) std::this_thread::yield();
      world.Abort("on purpose");
    });
    EXPECT_TRUE(FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_ABORTED, {"on purpose"}));
  }));
}

TEST(Stalls, SlowInitializationHoldsUpNoHostMessageAndHasADeadline) {
  EXPECT_TRUE(RunOn("auto", 2, [](const Group& world) {
    const Exercise exercise(world, {});
    Nccl().holds_initialization = true;
    Request request = world.Post(exercise.op());
    int word = world.rank();
    world.Run(world.rank() == 0 ? Send(&word, 1, 1) : Recv(&word, 1, 0));
    EXPECT_EQ(word, 0);
    request.SetTimeout(50ms);
    EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_TIMEOUT));
  }));
}

TEST(Stalls, UnequalLengthsAreAMismatchAndNoHang) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Message message = world.rank() == 0 ? Message::To(0, 1, 99) : Message::From(1, 0, 100);
    EXPECT_TRUE(FailsWith([&] { world.Run(message.op()); }, PLAIT_ERROR_MISMATCH,
                          {"100 bytes", "sent 99"}));
  }));
}

TEST(Stalls, FullDeviceIsNamedOnEveryRank) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Exercise exercise(world, {});
    if (world.rank() == 1) simulated::LeaveDeviceBytes(0);
    EXPECT_TRUE(FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_LIMIT, {"out of memory"}));
  }));
}

TEST(Stalls, ApplicationHearsOfAFailureBeforeLaterWorkRuns) {
  for (const bool peer_dies : {true, false}) {
    const Signals signals;
    EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
      const Exercise exercise(world, {});
      world.Run(exercise.op());
      world.Barrier();
      if (world.rank() == 1) {
        signals.Wait("followed");
        if (peer_dies) _exit(0);
        EXPECT_TRUE(FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_SYSTEM));
        return;
      }
      FailureWitness witness(world);
      Gate gate(*accelerator, accelerator->stream());
      Nccl().failed_kernels_hang = true;
      if (!peer_dies) Nccl().kernel_result = ncclSystemError;
      Request request = world.Post(exercise.op());
      request.WaitEnqueued();
      witness.LaunchFollower();
      gate.Open();
      signals.Set("followed");
      const FailureWitness::Failure failure = witness.Await();
      EXPECT_TRUE(failure.stream_was_held);
      EXPECT_FALSE(failure.has_graphs);
      EXPECT_TRUE(FailsWith([&] { request.Wait(); },
                            peer_dies ? PLAIT_ERROR_PEER_LOST : PLAIT_ERROR_SYSTEM));
    }));
  }
}

TEST(Stalls, OwnAbortCallsNoCallback) {
  EXPECT_TRUE(RunNccl(1, [](const Group& world) {
    const Exercise exercise(world, {});
    const FailureWitness witness(world);
    Gate gate(*accelerator, accelerator->stream());
    Request request = world.Post(exercise.op());
    request.WaitEnqueued();
    world.Abort();
    gate.Open();
    EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_ABORTED));
    EXPECT_FALSE(witness.was_told());
  }));
}

}  // namespace
}  // namespace plait::testing
