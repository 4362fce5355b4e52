// Later work on a stream must not see the result of a failed operation before the application has
// been told. The GPU and NCCL are simulated.
#include <array>

#include "plugins/nccl/test_graph.h"
#include "plugins/nccl/test_ranks.h"

namespace plait::testing {
namespace {

// Far longer than an abort takes to release another rank's kernel.
constexpr auto kSlowCallback = 150ms;

enum class Ending : uint8_t { kAbort, kDestroy, kTimeout };

// Rank 0's kernel never runs, and it ends the operation.
void End(Group group, Op op, Ending ending, const Signals& signals) {
  Nccl().holds_kernels = true;
  Request request = group.Post(op);
  request.WaitEnqueued();
  signals.Wait("followed");
  if (ending == Ending::kAbort) group.Abort();
  if (ending == Ending::kDestroy) const Group destroyed = std::move(group);
  if (ending == Ending::kTimeout) plait_request_set_timeout(request.get(), 1);
  EXPECT_TRUE(FailsWith([&] { request.Wait(); },
                        ending == Ending::kTimeout ? PLAIT_ERROR_TIMEOUT : PLAIT_ERROR_ABORTED));
  signals.Wait("told");
}

TEST(UndefinedData, PeersAbortWaitsForThisRanksCallback) {
  for (const bool collective : {true, false}) {
    for (const Ending ending : {Ending::kAbort, Ending::kDestroy, Ending::kTimeout}) {
      SCOPED_TRACE(::testing::Message()
                   << "collective " << collective << ", ending " << static_cast<int>(ending));
      const Signals signals;
      EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
        Group group = world.Subgroup({0, 1});
        const Exercise exercise(group, {});
        const Message message = world.rank() == 0 ? Message::To(0, 1, 9) : Message::From(1, 0, 9);
        const Op op = collective ? exercise.op() : message.op();
        group.Run(op);
        world.Barrier();
        if (world.rank() == 0) return End(std::move(group), op, ending, signals);
        FailureWitness witness(group, kSlowCallback);
        const Request request = group.Post(op);
        plait_request_wait_enqueued(request.get(), PLAIT_NO_TIMEOUT, nullptr);
        witness.LaunchFollower();
        signals.Set("followed");
        EXPECT_TRUE(witness.Await().stream_was_held);
        signals.Set("told");
      }));
    }
  }
}

// What the aborted replay has sent would be read by this rank's next one.
TEST(UndefinedData, IdleRankWithGraphsIsToldOnlyIfAReplayIsAborted) {
  for (const bool replaying : {true, false}) {
    const Signals signals;
    EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
      const Exercise exercise(world, {});
      const FailureWitness witness(world);
      const Graph graph([&] { world.Run(exercise.op()); });
      graph.Replay();
      world.Barrier();
      if (world.rank() == 1) {
        signals.Set("idle");
        signals.Wait("aborted");
        EXPECT_EQ(witness.was_told(), replaying);
        return signals.Set("seen");
      }
      signals.Wait("idle");
      if (replaying) graph.Launch();
      world.Abort();
      signals.Set("aborted");
      signals.Wait("seen");
    }));
  }
}

TEST(UndefinedData, IdleRankLaunchesNothingAfterAPeersAbort) {
  const Signals signals;
  EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
    const Message message = world.rank() == 0 ? Message::To(0, 1, 9) : Message::From(1, 0, 9);
    world.Run(message.op());
    world.Barrier();
    if (world.rank() == 0) {
      signals.Wait("idle");
      world.Abort("on purpose");
      signals.Set("aborted");
      return void(signals.Wait("failed"));
    }
    signals.Set("idle");
    signals.Wait("aborted");
    const int launches = Nccl().launches;
    EXPECT_TRUE(FailsWith([&] { world.Run(message.op()); }, PLAIT_ERROR_ABORTED, {"on purpose"}));
    EXPECT_EQ(Nccl().launches, launches);
    signals.Set("failed");
  }));
}

// The kernels of a sum and a maximum would finish. Both are known, so NCCL would launch at once.
TEST(UndefinedData, CallsThatDifferAreNeverBothLaunched) {
  for (const bool coalesced : {false, true}) {
    for (const int early : {0, 1}) {
      SCOPED_TRACE(::testing::Message() << "coalesced " << coalesced << ", early " << early);
      const Signals signals;
      EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
        const Exercise first(world, {.kind = PLAIT_ALLGATHER});
        const Exercise sum(world, {});
        const Exercise max(world, {.reduction = PLAIT_MAX});
        const auto post = [&](const Exercise& last) {
          std::vector<Op> batch{last.op()};
          if (coalesced) batch.insert(batch.begin(), first.op());
          for (Op& op : batch) op.coalesce = 1;
          return world.PostBatch(batch);
        };
        for (const Exercise* each : {&max, &sum, &sum, &sum}) conformance::WaitAll(post(*each));
        const int launches = Nccl().launches;
        if (world.rank() != early) signals.Wait("launched");
        std::vector<Request> requests = post(world.rank() == 0 ? sum : max);
        if (world.rank() == early) {
          requests.back().WaitEnqueued();
          signals.Set("launched");
        }
        EXPECT_TRUE(
            FailsWith([&] { requests.back().Wait(); }, PLAIT_ERROR_MISMATCH, {"sum", "max"}));
        EXPECT_EQ(Nccl().launches - launches, world.rank() == early ? 1 : 0);
      }));
    }
  }
}

// Rank 1 sends less than before, as with an epoch's last batch. Each side of NCCL divides its own
// length into chunks, so the kernels finish if there are as many.
TEST(UndefinedData, LengthsThatDifferAreNeverBothLaunched) {
  for (const bool alltoall : {false, true}) {
    for (const int early : {0, 1}) {
      SCOPED_TRACE(::testing::Message() << "alltoall " << alltoall << ", early " << early);
      const Signals signals;
      EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
        const auto input = accelerator->Allocate(200);
        const auto output = accelerator->Allocate(200);
        const std::array<uint64_t, 2> expected{100, 100};
        std::array<uint64_t, 2> sent = expected;
        const auto post = [&] {
          const int rank = world.rank();
          Op op(alltoall ? PLAIT_ALLTOALLV : rank == 1 ? PLAIT_SEND : PLAIT_RECV);
          op.Buffers(input.get(), output.get(), alltoall ? 0 : sent[0], PLAIT_UINT8);
          if (alltoall) {
            op.input_counts = sent.data();
            op.output_counts = expected.data();
          } else {
            op.peer = 1 - rank;
          }
          return world.Post(accelerator->Place(op));
        };
        for (int call = 0; call < 3; ++call) post().Wait();
        if (world.rank() == 1) sent[0] = 99;
        const int launches = Nccl().launches;
        if (world.rank() != early) signals.Wait("launched");
        Request request = post();
        if (world.rank() == early) {
          request.WaitEnqueued();
          signals.Set("launched");
        }
        EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_MISMATCH, {"99", "100"}));
        EXPECT_EQ(Nccl().launches - launches, world.rank() == early ? 1 : 0);
      }));
    }
  }
}

// Its fingerprint is that of the other rank's next call, but for the number.
TEST(UndefinedData, CallIsNotLaunchedAfterAnExtraOneOnTheHost) {
  const Signals signals;
  EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
    const Exercise exercise(world, {});
    for (int call = 0; call < 3; ++call) world.Run(exercise.op());
    const int launches = Nccl().launches;
    std::vector<Request> requests;
    if (world.rank() == 1) {
      signals.Wait("launched");
      requests = world.PostBatch(std::vector{Op(PLAIT_BARRIER), exercise.op()});
    } else {
      requests.emplace_back(world.Post(exercise.op())).WaitEnqueued();
      signals.Set("launched");
    }
    EXPECT_TRUE(FailsWith([&] { requests.back().Wait(); }, PLAIT_ERROR_MISMATCH));
    EXPECT_EQ(Nccl().launches - launches, 1 - world.rank());
  }));
}

}  // namespace
}  // namespace plait::testing
