#include <atomic>
#include <ctime>
#include <deque>
#include <future>
#include <thread>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

Spec Varied(uint64_t index) {
  return {.kind = kCollectives[index % kCollectives.size()],
          .count = index % 3 == 0 ? 30011U : 11U,
          .type = PLAIT_INT32,
          .salt = index};
}

std::chrono::nanoseconds ProcessorTime() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

template <typename Body>
void OnEightThreads(Body body) {
  std::vector<std::future<void>> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.push_back(std::async(std::launch::async, body, thread));
  }
  for (std::future<void>& thread : threads) thread.get();
}

CONFORMANCE_TEST(REQ_1, PostNeverBlocks, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const Exercise exercise(world, {.count = kMiB});
  const Message out = Message::To(rank.number(), rank.At(1), 4 * kMiB);
  const Message in = Message::From(rank.number(), rank.At(-1), 4 * kMiB);
  // One rank at a time, so a post that waited for a later rank would never return.
  if (rank.number() > 0) rank.WaitForKey("posted " + std::to_string(rank.number() - 1));
  std::vector<Request> requests = world.PostBatch(std::array{exercise.op(), out.op(), in.op()});
  if (rank.number() + 1 < rank.size()) {
    plait_result result{sizeof(plait_result)};
    EXPECT_EQ(plait_request_test(requests[0].get(), &result), PLAIT_PENDING)
        << "an allreduce ended before every rank had posted it";
    EXPECT_TRUE(result.state <= (accelerator != nullptr ? PLAIT_ENQUEUED : PLAIT_ACCEPTED))
        << "an allreduce that other ranks have yet to post is said to be enqueued or complete";
  }
  rank.SetKey("posted " + std::to_string(rank.number()));
  WaitAll(std::move(requests));
  EXPECT_TRUE(exercise.Verify());
  EXPECT_TRUE(in.Verify());
}

CONFORMANCE_TEST(REQ_2, ManyOutstandingWaitedInAnyOrder) {
  std::deque<Exercise> exercises;
  std::vector<Request> requests;
  for (uint64_t i = 0; i < 40; ++i) {
    requests.push_back(rank.world().Post(exercises.emplace_back(rank.world(), Varied(i)).op()));
  }
  for (size_t step = 0; step < requests.size(); ++step) {
    const size_t i = rank.number() % 2 == 0 ? step : requests.size() - 1 - step;
    if (i % 2 == 0) requests[i].Wait();
    while (!requests[i].Test()) std::this_thread::yield();
    ASSERT_TRUE(exercises[i].Verify());
  }
}

CONFORMANCE_TEST(REQ_3, BuffersAreFreeOnCompletion, .fewest_ranks = 2) {
  const Group& world = rank.world();
  for (uint64_t round = 0; round < 40; ++round) {
    const uint64_t bytes = uint64_t{8} << (round % 19);
    const Message out = Message::To(rank.number(), rank.At(1), bytes, round, round % 2 == 1);
    const Message in = Message::From(rank.number(), rank.At(-1), bytes, round);
    std::vector<Request> requests = world.PostBatch(std::array{out.op(), in.op()});
    requests[0].Wait();
    out.buffer().Fill(std::byte{0xff});
    requests[1].Wait();
    ASSERT_TRUE(in.Verify()) << "after the sender overwrote the buffer of its completed send";
  }
  for (const plait_kind kind : kCollectives) {
    const Exercise exercise(
        world, {.kind = kind, .count = 40009, .type = PLAIT_INT32, .memory = Memory::kShared});
    world.Run(exercise.op());
    ASSERT_TRUE(exercise.OverwriteInputAndVerify());
  }
}

CONFORMANCE_TEST(REQ_4, CallbacksRunOnceAndMayPost) {
  struct Chain {
    const Group& group;
    std::deque<Exercise> exercises{};
    std::atomic<size_t> calls = 0;
    std::promise<void> finished{};

    void PostNext() {
      Op op = exercises[calls].op();
      op.callback_context = this;
      op.callback = [](void* context, const plait_result* result) {
        auto& chain = *static_cast<Chain*>(context);
        EXPECT_TRUE(result->status == PLAIT_OK)
            << "a callback got an error: " << plait_error_message();
        EXPECT_TRUE(chain.exercises[chain.calls].Verify());
        ++chain.calls < chain.exercises.size() ? chain.PostNext() : chain.finished.set_value();
      };
      const Request dropped = group.Post(op);
    }
  };
  Chain chain{rank.world()};
  for (uint64_t i = 0; i < 20; ++i) chain.exercises.emplace_back(chain.group, Varied(i));
  chain.PostNext();
  chain.finished.get_future().wait();
  chain.group.Barrier();
  EXPECT_EQ(chain.calls.load(), chain.exercises.size())
      << "the number of callbacks is not that of the operations";

  bool called = false;
  Op barrier(PLAIT_BARRIER);
  barrier.callback_context = &called;
  barrier.callback = [](void* flag, const plait_result* /*result*/) {
    *static_cast<bool*>(flag) = true;
  };
  chain.group.Post(barrier).Wait();
  EXPECT_TRUE(called) << "wait returned before the callback had run";
}

CONFORMANCE_TEST(REQ_5, OperationsAdvanceWithoutAWaiter, .fewest_ranks = 2) {
  const Exercise exercise(rank.world(), {.count = kMiB});
  Request request = rank.world().Post(exercise.op());
  // The others make no call into the group until rank 0 has its result.
  if (rank.number() == 0) request.Wait();
  rank.StoreBarrier("rank 0 is done");
  request.Wait();
  EXPECT_TRUE(exercise.Verify());
}

CONFORMANCE_TEST(REQ_6, BatchIsAllOrNothing) {
  const Group& world = rank.world();
  const Exercise first(world, Varied(1));
  const Exercise second(world, Varied(3));
  const Message out = Message::To(rank.number(), rank.At(1), kMiB);
  const Message in = Message::From(rank.number(), rank.At(-1), kMiB);
  std::vector<Op> ops{first.op(), out.op(), in.op(), second.op(),
                      Placed(Op(PLAIT_BROADCAST)).Peer(-5)};
  EXPECT_TRUE(FailsWith([&] { WaitAll(world.PostBatch(ops)); }, PLAIT_ERROR_INVALID,
                        {"position 4", "root -5"}));
  world.Barrier();
  EXPECT_TRUE(in.Verify(0)) << "part of a refused batch ran";
  ops.pop_back();
  WaitAll(world.PostBatch(ops));
  EXPECT_TRUE(first.Verify());
  EXPECT_TRUE(second.Verify());
  EXPECT_TRUE(in.Verify());
}

CONFORMANCE_TEST(REQ_7, ThreadsOnTheirOwnGroups, .most_ranks = 4, .reorders_groups = true) {
  const Group& world = rank.world();
  OnEightThreads([&](int thread) {
    const Group own = world.Subgroup(Range(0, rank.size()), {.name = std::to_string(thread)});
    for (uint64_t i = 0; i < 15; ++i) ASSERT_TRUE(Works(own, Varied(100 * thread + i)));
  });
}

CONFORMANCE_TEST(REQ_8, ThreadsShareOneGroup, .needs = PLAIT_CAPABILITY_TAGGED, .most_ranks = 4) {
  const Group& world = rank.world();
  OnEightThreads([&](int thread) {
    for (uint64_t i = 0; i < 40; ++i) {
      const uint64_t bytes = uint64_t{1} << (i % 19);
      const Message out = Message::To(rank.number(), rank.At(1), bytes, 100 * thread + i);
      const Message in = Message::From(rank.number(), rank.At(-1), bytes, 100 * thread + i);
      Request sent = world.Post(out.op(thread));
      world.Run(in.op(thread));
      sent.Wait();
      ASSERT_TRUE(in.Verify());
      if (thread == 0) ASSERT_TRUE(Works(world, Varied(i)));
    }
  });
}

// The sleep is deliberate: a rank that spun meanwhile would use that much processor time.
CONFORMANCE_TEST(REQ_9, IdleAndWaitingRanksSleep, .fewest_ranks = 2, .most_ranks = 2) {
  constexpr auto kPause = 400ms;
  ASSERT_TRUE(IsUsable(rank.world()));
  const auto before = ProcessorTime();
  if (rank.number() == 0) std::this_thread::sleep_for(kPause);
  rank.world().Barrier();
  EXPECT_LT(ProcessorTime() - before, kPause / 4)
      << "in " << kPause.count()
      << " ms of idling or waiting, the process used too much processor time";
}

}  // namespace
}  // namespace plait::conformance
