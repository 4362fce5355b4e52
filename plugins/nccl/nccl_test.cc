// NCCL's own hazards, beyond what the conformance suite tries. The GPU and NCCL are simulated.
#include <malloc.h>

#include <deque>
#include <thread>

#include "plugins/nccl/test_ranks.h"

namespace plait::testing {
namespace {

TEST(Nccl, RepeatedCallIsEnqueuedWithoutTheStreamOrAnotherRank) {
  const Signals signals;
  EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
    std::deque<Exercise> exercises;
    for (const plait_kind kind : conformance::kCollectives) {
      world.Run(exercises.emplace_back(world, conformance::Spec{kind}).op());
    }
    world.Run(accelerator->Place(Op(PLAIT_BARRIER)));
    if (world.rank() == 1) signals.Wait("enqueued");
    Gate gate(*accelerator, accelerator->stream());
    std::vector<Request> requests;
    for (const Exercise& each : exercises) requests.push_back(world.Post(each.op()));
    requests.push_back(world.Post(accelerator->Place(Op(PLAIT_BARRIER))));
    requests.back().WaitEnqueued();
    for (const Request& request : requests) EXPECT_EQ(StateOf(request), PLAIT_ENQUEUED);
    signals.Set("enqueued");
    gate.Open();
    conformance::WaitAll(std::move(requests));
    for (const Exercise& each : exercises) EXPECT_TRUE(each.Verify());
  }));
}

TEST(Nccl, AbortKeepsTheBuffersUntilTheStreamHasPassedThem) {
  for (const bool in_progress : {false, true}) {
    EXPECT_TRUE(RunNccl(1, [&](const Group& world) {
      const Exercise exercise(world, {});
      Gate gate(*accelerator, accelerator->stream());
      Nccl().holds_launches = in_progress;
      Request request = world.Post(exercise.op());
      if (!in_progress) request.WaitEnqueued();
      world.Abort("on purpose");
      EXPECT_EQ(plait_request_wait_for(request.get(), 50, nullptr), PLAIT_PENDING);
      gate.Open();
      EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_ABORTED, {"on purpose"}));
      EXPECT_EQ(Nccl().aborts, 1);
    }));
  }
}

// Each abort waits for the other communicator's kernel.
TEST(Nccl, SeveralCommunicatorsAbortInTurn) {
  const Signals signals;
  EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
    const Group other = world.Subgroup({0, 1});
    EXPECT_TRUE(Works(world, {}) && Works(other, {}));
    if (world.rank() == 1) return void(signals.Wait("aborted"));
    const Exercise exercise(world, {});
    const tools::Accelerator::Handle stream = accelerator->MakeStream();
    Op beside = exercise.op();
    beside.stream = stream.get();
    std::array requests{world.Post(exercise.op()), other.Post(beside)};
    for (Request& request : requests) request.WaitEnqueued();
    world.Abort();
    EXPECT_TRUE(FailsWith([&] { requests[0].Wait(); }, PLAIT_ERROR_ABORTED));
    other.Abort();
    EXPECT_TRUE(FailsWith([&] { requests[1].Wait(); }, PLAIT_ERROR_ABORTED));
    signals.Set("aborted");
  }));
}

TEST(Nccl, GroupEndsInGoodOrderAndWaitsForNoOtherRank) {
  EXPECT_TRUE(RunNccl(1, [](const Group& world) {
    EXPECT_TRUE(Works(world.Subgroup({0}), {}));
    Nccl().holds_destruction = true;
    EXPECT_TRUE(Works(world.Subgroup({0}), {}));
    EXPECT_GE(Nccl().communicators, 2);
    Nccl().holds_destruction = false;
    while (Nccl().communicators != 1) std::this_thread::yield();
    EXPECT_EQ(Nccl().aborts, 0);
  }));
}

TEST(Nccl, FinishedStreamIsNoSuccessAfterAnError) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Exercise exercise(world, {});
    if (world.rank() == 1) Nccl().kernel_result = ncclSystemError;
    EXPECT_TRUE(FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_SYSTEM,
                          {"rank 1", "a simulated fault"}));
    Nccl().kernel_result = ncclSuccess;
    EXPECT_TRUE(Works(world.Shrink(), {}));
  }));
}

// Rank 1 is stopped until rank 0's abort has given up waiting for it, so it finds its kernel over
// before it hears anything.
TEST(Nccl, KernelThatAPeersAbortReleasedIsNoSuccess) {
  for (const bool collective : {true, false, true, false, true, false}) {
    const Signals signals;
    EXPECT_TRUE(RunNccl(2, [&](const Group& world) {
      const Exercise exercise(world, {});
      const Message message = world.rank() == 0 ? Message::To(0, 1, 99) : Message::From(1, 0, 99);
      const Op op = collective ? exercise.op() : message.op();
      world.Run(op);
      if (world.rank() == 1) {
        Request request = world.Post(op);
        request.WaitEnqueued();
        signals.Set("enqueued");
        signals.Wait("posted");
        plait_request_wait_for(request.get(), 10, nullptr);
        signals.Stop();
        accelerator->Finish(accelerator->stream());
        EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_SYSTEM, {"rank 0"}));
        return signals.Set("failed");
      }
      signals.Wait("enqueued");
      Gate gate(*accelerator, accelerator->stream());
      Nccl().kernel_result = ncclSystemError;
      Request request = world.Post(op);
      request.WaitEnqueued();
      signals.Set("posted");
      const pid_t stopped = signals.AwaitStopped();
      gate.Open();
      // This rank tells nobody until it has looked for a better cause.
      while (Nccl().communicators != 0) plait_request_test(request.get(), nullptr);
      kill(stopped, SIGCONT);
      signals.Wait("failed");
    }));
  }
}

TEST(Nccl, PerThreadStreamIsRefused) {
  for (const char* backend : {"nccl", "shm"}) {
    EXPECT_TRUE(RunOn(backend, 1, [](const Group& world) {
      const Exercise exercise(world, {});
      Op op = exercise.op();
      op.stream = cudaStreamPerThread;
      EXPECT_TRUE(FailsWith([&] { world.Run(op); }, PLAIT_ERROR_INVALID, {"cudaStreamPerThread"}));
    }));
  }
}

TEST(Nccl, DeviceFaultFailsTheGroupOnEveryRank) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Exercise exercise(world, {});
    std::optional<Gate> gate;
    if (world.rank() == 1) gate.emplace(*accelerator, accelerator->stream());
    Request request = world.Post(exercise.op());
    if (gate) {
      request.WaitEnqueued();
      simulated::BreakDevices();
    }
    EXPECT_TRUE(FailsWith([&] { request.Wait(); }, PLAIT_ERROR_SYSTEM,
                          {"rank 1", "illegal memory access"}));
  }));
}

TEST(Nccl, BatchIsOneGroupWhichIsClosedAfterAnError) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    EXPECT_TRUE(PassesAround(world, 1 << 20));
    const int before = Nccl().launches;
    EXPECT_TRUE(PassesAround(world, 1 << 20));
    EXPECT_EQ(Nccl().launches, before + 1);
    world.Barrier();
    Nccl().receive_result = ncclInternalError;
    EXPECT_TRUE(FailsWith([&] { PassesAround(world, 8); }, PLAIT_ERROR_SYSTEM, {"NCCL cannot"}));
    EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  }));
}

TEST(Nccl, RunsWhatItCanAndLeavesTheRestToTheCore) {
  EXPECT_TRUE(RunNccl(3, [](const Group& world) {
    const auto native = [&](const conformance::Spec& spec) {
      const int before = Nccl().collectives;
      EXPECT_TRUE(Works(world, spec));
      return Nccl().collectives != before;
    };
    EXPECT_TRUE(native({.type = PLAIT_INT8, .reduction = PLAIT_AVERAGE}));
    EXPECT_TRUE(native({.type = PLAIT_BFLOAT16, .reduction = PLAIT_AVERAGE, .scale = 0.3}));
    EXPECT_TRUE(native({.type = PLAIT_INT64, .skew = 3}));
    EXPECT_TRUE(native({.kind = PLAIT_ALLTOALL, .type = PLAIT_INT16}));
    EXPECT_TRUE(native({.type = PLAIT_BOOL}));
    EXPECT_TRUE(native({.kind = PLAIT_REDUCE_SCATTERV}));
    EXPECT_FALSE(native({.type = PLAIT_INT16}));
    EXPECT_FALSE(native({.type = PLAIT_BOOL, .reduction = PLAIT_BIT_XOR}));
    EXPECT_FALSE(native({.type = PLAIT_INT32, .reduction = PLAIT_BIT_OR}));
    EXPECT_FALSE(native({.type = PLAIT_FLOAT16, .scale = 4}));
    EXPECT_FALSE(native({.type = PLAIT_FLOAT16, .scale = 0x1p-15}));
  }));
}

TEST(Nccl, ReducesFloat8OnlyIfEveryGpuCan) {
  for (const int oldest : {8, 9}) {
    EXPECT_TRUE(RunOn("auto", 2, [&](const Group& world) {
      if (world.rank() == 1) Cuda().architecture = oldest;
      const auto memory = accelerator->Allocate(1);
      uint8_t code = 0x38;  // 1
      accelerator->CopyNow(memory.get(), &code, 1);
      world.Run(accelerator->Place(
          Op(PLAIT_ALLREDUCE).Buffers(memory.get(), memory.get(), 1, PLAIT_FLOAT8_E4M3)));
      accelerator->CopyNow(&code, memory.get(), 1);
      EXPECT_EQ(code, 0x40);
      EXPECT_EQ(Nccl().collectives, oldest == 9 ? 1 : 0);
    }));
  }
}

TEST(Nccl, LazyGroupFollowsItsFirstBuffer) {
  EXPECT_TRUE(RunOn("shm", 2, [](const Group& world) {
    const Group group = world.Split(0, 0, {.backend = "nccl", .options = "lazy_device=on"});
    EXPECT_EQ(Nccl().communicators, 0);
    UseDevice(1 - world.rank());
    EXPECT_TRUE(Works(group, {}));
    EXPECT_EQ(group.Device(MemoryProviderOf("nccl")), 1 - world.rank());
  }));
}

TEST(Nccl, OneRankAveragesAndScalesEveryElement) {
  EXPECT_TRUE(RunNccl(1, [](const Group& world) {
    EXPECT_TRUE(Works(world, {.count = 4097, .reduction = PLAIT_AVERAGE}));
    EXPECT_TRUE(Works(world, {.count = 4097, .scale = 0.5}));
  }));
}

TEST(Nccl, VersionsMustBeRecentAndEqual) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    config.backend = "nccl";
    Nccl().version = 22602;
    EXPECT_TRUE(
        FailsWith([&] { Group::Create(config); }, PLAIT_ERROR_UNAVAILABLE, {"NCCL 2.26.2"}));
    Nccl().version = 22703 + config.rank;
    EXPECT_TRUE(FailsWith([&] { Group::Create(config); }, PLAIT_ERROR_MISMATCH,
                          {"rank 0 has NCCL 2.27.3 but rank 1 has 2.27.4"}));
  }));
}

TEST(Nccl, GroupIsBoundToTheLocalRanksDevice) {
  EXPECT_TRUE(RunNccl(3, [](const Group& world) {
    EXPECT_EQ(accelerator->device(), world.rank());
    EXPECT_TRUE(Works(world.Subgroup({2, 1, 0}), {}));
    const std::string other = std::to_string(7 - world.rank());
    UseDevice(7 - world.rank());
    EXPECT_TRUE(FailsWith([&] { world.Run(Exercise(world, {}).op()); }, PLAIT_ERROR_INVALID,
                          {"option device=" + other}));
    EXPECT_TRUE(Works(world.Subgroup({0, 1, 2}, {.options = "device=" + other}), {}));
    EXPECT_TRUE(FailsWith([&] { world.Split(0, 0, {.options = "device=8"}); }, PLAIT_ERROR_INVALID,
                          {"there are 8 cuda devices"}));
  }));
}

TEST(Auto, OpensNcclForTheFirstCudaBufferAndNoSooner) {
  EXPECT_TRUE(RunOn("auto", 2, [](const Group& world) {
    int one = 1;
    world.Run(Allreduce(&one, &one, 1));
    EXPECT_EQ(Nccl().communicators, 0);
    EXPECT_TRUE(Works(world, {}));
    const Group child = world.Split(0, 0);
    EXPECT_TRUE(Works(child, {}));
    EXPECT_EQ(Nccl().collectives, 2);
    EXPECT_TRUE(Works(world.Split(0, 0, {.backend = "shm"}), {}));
    EXPECT_EQ(Nccl().collectives, 2);
  }));
}

TEST(Auto, FirstSendNeedsNoCallFromTheOtherRanks) {
  const Signals signals;
  EXPECT_TRUE(RunOn("auto", 3, [&](const Group& world) {
    if (world.rank() == 2) return void(signals.Wait("received"));
    const Message message = world.rank() == 0 ? Message::To(0, 1, 999) : Message::From(1, 0, 999);
    world.Run(message.op());
    EXPECT_TRUE(message.Verify());
    EXPECT_EQ(Nccl().communicators, 1);
    world.rank() == 1 ? signals.Set("received") : void(signals.Wait("received"));
  }));
}

TEST(Auto, DoesNotFallBackWhenOneRankCannotRunNccl) {
  EXPECT_TRUE(RunOn("auto", 2, [](const Group& world) {
    if (world.rank() == 1) Nccl().version = 22602;
    EXPECT_TRUE(FailsWith([&] { world.Run(Exercise(world, {}).op()); }, PLAIT_ERROR_UNAVAILABLE,
                          {"must open nccl", "NCCL 2.26.2"}));
  }));
}

TEST(Auto, HostMessagesOutliveTheDevicesFailure) {
  EXPECT_TRUE(RunOn("auto", 2, [](const Group& world) {
    EXPECT_TRUE(Works(world, {}));
    int word = world.rank();
    if (world.rank() == 0) {
      EXPECT_TRUE(FailsWith([&] { world.Run(Message::From(0, 1, 8).op().Timeout(20ms)); },
                            PLAIT_ERROR_TIMEOUT));
    }
    world.Run(world.rank() == 0 ? Send(&word, 1, 1) : Recv(&word, 1, 0));
    EXPECT_EQ(word, 0);
  }));
}

TEST(Auto, MemberThatLeftBeforeTheOpeningIsNamed) {
  EXPECT_TRUE(RunOn("auto", 3, [&](const Group& world) {
    std::optional<Group> group = world.Split(0, 0);
    if (world.rank() == 2) group.reset();
    if (world.rank() == 0) {
      EXPECT_TRUE(FailsWith([&] { group->Run(Message::To(0, 2, 8).op()); }, PLAIT_ERROR_PEER_LOST,
                            {"rank 2 left"}));
    }
    world.Barrier();
  }));
}

TEST(Nccl, RequestOutlivesAGroupThatWasDestroyedOnABusyStream) {
  EXPECT_TRUE(RunNccl(1, [](const Group& world) {
    // Each group has a segment of shm's, for its mismatch checks.
    const auto segments = [] {
      std::ifstream maps("/proc/self/maps");
      int count = 0;
      for (std::string line; std::getline(maps, line);) {
        if (line.find("memfd:plait-shm") != std::string::npos) ++count;
      }
      return count;
    };
    const Exercise exercise(world, {});
    const int without_group = segments();
    Gate gate(*accelerator, accelerator->stream());
    std::optional<Group> group = world.Subgroup({0});
    Request request = group->Post(exercise.op());
    request.WaitEnqueued();
    group.reset();
    ASSERT_GT(segments(), without_group);
    gate.Open();
    EXPECT_EQ(plait_request_wait_for(request.get(), 20000, nullptr), PLAIT_ERROR_ABORTED);
    // The background thread may be the one that releases the group.
    const auto deadline = std::chrono::steady_clock::now() + 20s;
    while (segments() > without_group && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    EXPECT_EQ(segments(), without_group) << "the group was never released";
  }));
}

TEST(Staging, SendOnABusyStreamHoldsUpNoOther) {
  EXPECT_TRUE(RunOn("shm", 2, [](const Group& world) {
    const auto make = world.rank() == 0 ? Message::To : Message::From;
    const Message slow = make(world.rank(), 1 - world.rank(), 99, 1, false);
    const Message quick = make(world.rank(), 1 - world.rank(), 99, 2, false);
    const tools::Accelerator::Handle stream = accelerator->MakeStream();
    Gate gate(*accelerator, stream.get());
    Op held = slow.op(1);
    if (world.rank() == 0) held.stream = stream.get();
    Request request = world.Post(held);
    world.Run(quick.op(2).Timeout(10s));
    gate.Open();
    request.Wait();
    EXPECT_TRUE(slow.Verify() && quick.Verify());
  }));
}

TEST(Staging, CoresScratchIsReusedForEachPiece) {
  EXPECT_TRUE(RunOn("example", 2, [](const Group& world) {
    const Group group = world.Split(0, 0, {.options = "stage_bytes=256K"});
    const Exercise exercise(group, {.count = 8 << 20});
    const auto heap = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    const size_t before = heap();
    group.Run(exercise.op());
    EXPECT_LT(heap(), before + (8 << 20));
  }));
}

TEST(Staging, HostMemoryIsBounded) {
  EXPECT_TRUE(RunOn("shm", 2, [](const Group& world) {
    EXPECT_TRUE(Works(world, {.kind = PLAIT_ALLTOALLV, .count = 8 << 20}));
    const Message out = Message::To(world.rank(), 1 - world.rank(), 4 << 20);
    const Message in = Message::From(world.rank(), 1 - world.rank(), 4 << 20);
    std::vector<Op> ops(20, out.op());
    ops.resize(40, in.op());
    conformance::WaitAll(world.PostBatch(ops));
    EXPECT_TRUE(in.Verify());
    EXPECT_LE(simulated::PinnedBytes(), 14 << 20);
  }));
}

TEST(Staging, AbortDoesNotWaitForTheCallersStream) {
  EXPECT_TRUE(RunOn("shm", 1, [](const Group& world) {
    const Exercise exercise(world, {});
    const Message out = Message::To(0, 0, 8);
    const Message in = Message::From(0, 0, 8);
    Gate gate(*accelerator, accelerator->stream());
    std::vector<Request> requests = world.PostBatch(std::array{exercise.op(), out.op(), in.op()});
    EXPECT_EQ(plait_request_wait_enqueued(requests[0].get(), 20, nullptr), PLAIT_PENDING);
    world.Abort();
    for (Request& each : requests) {
      EXPECT_TRUE(FailsWith([&] { each.Wait(); }, PLAIT_ERROR_ABORTED));
    }
    gate.Open();
  }));
}

}  // namespace
}  // namespace plait::testing
