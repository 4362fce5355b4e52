// What a call asks of CUDA and NCCL, which are simulated, and count it.
#include <deque>

#include "plugins/nccl/test_ranks.h"

namespace plait::testing {
namespace {

struct Counts {
  static Counts Now() {
    return {Nccl().launches,
            Nccl().threads,
            Cuda().event_records,
            Cuda().event_creations,
            Cuda().stream_waits,
            Cuda().copies,
            Cuda().allocations + Cuda().frees};
  }
  friend auto Since(const Counts& before) {
    const Counts now = Now();
    return std::array{now.launches - before.launches,
                      now.threads - before.threads,
                      now.records - before.records,
                      now.creations - before.creations,
                      now.waits - before.waits,
                      now.copies - before.copies,
                      now.allocations - before.allocations};
  }

  int launches, threads, records, creations, waits, copies, allocations;
};

// All else is 0.
std::array<int, 7> LaunchesWithAnEventEach(int count) { return {count, 0, count}; }

// Posts each of `batches` behind a stream that stands still, so any synchronization would hang.
// Returns what the second round took: the first makes the events.
std::array<int, 7> CostOf(const Group& world, const std::vector<std::vector<Op>>& batches) {
  // Until the core has learned the loop.
  for (int step = 0; step < 3; ++step) {
    for (const std::vector<Op>& batch : batches) conformance::WaitAll(world.PostBatch(batch));
  }
  std::array<int, 7> cost{};
  for (int round = 0; round < 2; ++round) {
    Gate gate(*accelerator, accelerator->stream());
    std::vector<Request> requests;
    const Counts before = Counts::Now();
    const int queries = simulated::EventQueries();
    for (const std::vector<Op>& batch : batches) {
      for (Request& each : world.PostBatch(batch)) {
        EXPECT_EQ(plait_request_wait_enqueued(each.get(), 0, nullptr), PLAIT_OK);
        requests.push_back(std::move(each));
      }
    }
    cost = Since(before);
    EXPECT_EQ(simulated::EventQueries(), queries) << "the caller's thread has polled the device";
    gate.Open();
    conformance::WaitAll(std::move(requests));
  }
  return cost;
}

TEST(Costs, CollectiveIsOneLaunchAndOneEventOnTheCallersThread) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    std::deque<Exercise> exercises;
    std::vector<std::vector<Op>> calls;
    for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_BROADCAST, PLAIT_REDUCE, PLAIT_ALLGATHER,
                                  PLAIT_REDUCE_SCATTER, PLAIT_REDUCE_SCATTERV, PLAIT_ALLTOALL}) {
      for (const plait_type type : {PLAIT_FLOAT32, PLAIT_BOOL}) {
        calls.push_back({exercises.emplace_back(world, conformance::Spec{kind, 100, type}).op()});
      }
    }
    EXPECT_EQ(CostOf(world, calls), LaunchesWithAnEventEach(std::ssize(calls)));
    for (const Exercise& each : exercises) EXPECT_TRUE(each.Verify());
  }));
}

TEST(Costs, CoalescedCollectivesAreOneLaunch) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    std::deque<Exercise> exercises;
    std::vector<Op> batch;
    for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_ALLGATHER, PLAIT_REDUCE_SCATTER}) {
      batch.push_back(exercises.emplace_back(world, conformance::Spec{kind}).op());
    }
    EXPECT_EQ(CostOf(world, {batch}), LaunchesWithAnEventEach(3));
    for (Op& op : batch) op.coalesce = 1;
    EXPECT_EQ(CostOf(world, {batch}), LaunchesWithAnEventEach(1));
    for (const Exercise& each : exercises) EXPECT_TRUE(each.Verify());
  }));
}

TEST(Costs, ExchangeWithOnePeerIsOneLaunch) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    const Message out = Message::To(world.rank(), 1 - world.rank(), 999);
    const Message in = Message::From(world.rank(), 1 - world.rank(), 999);
    EXPECT_EQ(CostOf(world, {{out.op(), in.op()}}), LaunchesWithAnEventEach(1));
    EXPECT_TRUE(in.Verify());
  }));
}

TEST(Costs, ScratchComesFromTheCaller) {
  EXPECT_TRUE(RunNccl(2, [](const Group& world) {
    using Scratch = std::vector<std::shared_ptr<std::byte[]>>;
    const Exercise misaligned(world, {.type = PLAIT_INT64, .skew = 3});
    Scratch scratch;
    plait_op_hooks hooks{
        sizeof(plait_op_hooks), 0, [](void* context, uint64_t bytes) -> void* {
          return static_cast<Scratch*>(context)->emplace_back(accelerator->Allocate(bytes)).get();
        }};
    Op op = misaligned.op();
    op.hooks = &hooks;
    op.hooks_context = &scratch;
    const int before = Cuda().allocations;
    world.Run(op);
    EXPECT_EQ(scratch.size(), 2U);
    EXPECT_EQ(Cuda().allocations - before, 2);
    EXPECT_TRUE(misaligned.Verify());
    world.Barrier();
    hooks.allocate = [](void* /*context*/, uint64_t /*bytes*/) -> void* { return nullptr; };
    EXPECT_TRUE(FailsWith([&] { world.Run(op); }, PLAIT_ERROR_LIMIT, {"no room"}));
  }));
}

}  // namespace
}  // namespace plait::testing
