// Operations in CUDA graphs. The GPU and NCCL are simulated.
#include <deque>

#include "plugins/nccl/test_graph.h"
#include "plugins/nccl/test_ranks.h"

namespace plait::testing {
namespace {

TEST(Graphs, EveryCollectiveReplays) {
  for (const char* backend : {"nccl", "auto"}) {
    EXPECT_TRUE(RunOn(backend, 3, [](const Group& world) {
      std::deque<Exercise> exercises;
      for (const plait_kind kind : conformance::kCollectives) {
        for (const plait_type type : {PLAIT_FLOAT32, PLAIT_BOOL}) {
          exercises.emplace_back(world, conformance::Spec{.kind = kind, .type = type});
        }
      }
      const Graph graph([&] {
        for (const Exercise& each : exercises) world.Run(each.op());
      });
      EXPECT_FALSE(exercises[0].Verify()) << "it ran during the capture";
      graph.Replay();
      for (const Exercise& each : exercises) EXPECT_TRUE(each.Verify());
      EXPECT_TRUE(Works(world, {}));
    }));
  }
}

TEST(Graphs, EachReplayReducesAgain) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const auto memory = accelerator->Allocate(sizeof(int));
    auto* const on_device = reinterpret_cast<int*>(memory.get());
    int value = 1;
    accelerator->CopyNow(on_device, &value, sizeof(value));
    const Graph graph([&] { world.Run(accelerator->Place(Allreduce(on_device, on_device, 1))); });
    for (int replay = 0; replay < 5; ++replay) graph.Replay();
    accelerator->CopyNow(&value, on_device, sizeof(value));
    EXPECT_EQ(value, 32);
  }));
}

TEST(Graphs, BatchWithSeveralPeersReplays) {
  EXPECT_TRUE(RunNccl(3, [](const Group& world) {
    const Message out = Message::To(world.rank(), (world.rank() + 1) % 3, 1 << 20);
    const Message in = Message::From(world.rank(), (world.rank() + 2) % 3, 1 << 20);
    const Graph graph(
        [&] { conformance::WaitAll(world.PostBatch(std::array{out.op(), in.op()})); });
    graph.Replay();
    EXPECT_TRUE(in.Verify());
  }));
}

TEST(Graphs, CallsAreComparedAtTheCapture) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Exercise exercise(world, {.count = 100U + world.rank()});
    const Graph graph([&] {
      EXPECT_TRUE(FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_MISMATCH,
                            {"100 float32", "101 float32"}));
    });
    EXPECT_EQ(Nccl().collectives, 0);
  }));
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Exercise exercise(world, {});
    const auto run = [&] {
      EXPECT_TRUE(
          FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_MISMATCH, {"graph capture"}));
    };
    world.rank() == 0 ? void(Graph(run)) : run();
  }));
}

TEST(Graphs, WhatCannotBeCapturedIsRefusedAndHarmsNothing) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Group staged = world.Split(0, 0, {.backend = "shm"});
    const Exercise on_host(world, {.type = PLAIT_INT16});
    const Exercise fine(world, {});
    const Graph graph([&] {
      EXPECT_TRUE(FailsWith([&] { world.Run(on_host.op()); }, PLAIT_ERROR_UNSUPPORTED,
                            {"captured", "int16 runs on the host"}));
      EXPECT_TRUE(FailsWith([&] { staged.Run(fine.op()); }, PLAIT_ERROR_UNSUPPORTED,
                            {"captured", "staged"}));
      world.Run(fine.op());
    });
    graph.Replay();
    EXPECT_TRUE(fine.Verify());
    EXPECT_TRUE(Works(world, {.type = PLAIT_INT16}));
    EXPECT_TRUE(Works(staged, {}));
  }));
}

TEST(Graphs, DeathDuringAReplayIsNamed) {
  EXPECT_TRUE(RunNccl(3, [](const Group& world) {
    const Exercise exercise(world, {});
    FailureWitness witness(world);
    const Graph graph([&] { world.Run(exercise.op()); });
    graph.Replay();
    world.Barrier();
    if (world.rank() == 1) _exit(0);
    graph.Launch();
    const FailureWitness::Failure failure = witness.Await();
    EXPECT_EQ(failure.status, PLAIT_ERROR_PEER_LOST);
    EXPECT_NE(failure.message.find("rank 1"), std::string::npos) << failure.message;
    EXPECT_TRUE(failure.has_graphs);
    accelerator->Finish(accelerator->stream());
    EXPECT_TRUE(FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_PEER_LOST, {"rank 1"}));
  }));
}

TEST(Graphs, ReplayThatAPeerNeverMakesTimesOut) {
  const Signals signals;
  EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
    const Exercise exercise(world, {});
    EXPECT_TRUE(Works(world, {}));
    FailureWitness witness(world);
    const Graph graph([&] { world.Run(Op(exercise.op()).Timeout(2s)); });
    if (world.rank() == 1) return void(signals.Wait("failed"));
    graph.Launch();
    witness.LaunchFollower();
    const FailureWitness::Failure failure = witness.Await();
    EXPECT_EQ(failure.status, PLAIT_ERROR_TIMEOUT);
    EXPECT_NE(failure.message.find("replay"), std::string::npos) << failure.message;
    EXPECT_TRUE(failure.stream_was_held);
    signals.Set("failed");
  }));
}

TEST(Graphs, OperationBesideACaptureDoesNotInvalidateIt) {
  for (const char* backend : {"nccl", "shm"}) {
    EXPECT_TRUE(RunOn(backend, 2, [](const Group& world) {
      const Exercise exercise(world, {});
      const tools::Accelerator::Handle other = accelerator->MakeStream();
      Op beside = exercise.op();
      beside.stream = other.get();
      const Graph graph([&] { world.Run(beside); });
      EXPECT_TRUE(exercise.Verify());
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
      cuThreadExchangeStreamCaptureMode(&mode);
      EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL) << "the thread's mode was changed";
    }));
  }
}

}  // namespace
}  // namespace plait::testing
