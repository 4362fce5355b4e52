#include <thread>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

constexpr auto kShort = 100ms;

// All but the last rank call `op`. Rank 0 calls last, and only it has a short deadline.
::testing::AssertionResult TimesOut(Rank& rank, const Group& group, Op op,
                                    const std::vector<std::string>& words) {
  if (rank.number() == 0) {
    for (int other = 1; other < rank.size() - 1; ++other) {
      rank.WaitForKey("called " + std::to_string(other));
    }
    op.Timeout(kShort);
  }
  Request request = group.Post(op);
  rank.SetKey("called " + std::to_string(rank.number()));
  return FailsWith([&] { request.Wait(); }, PLAIT_ERROR_TIMEOUT, words);
}

void AwaitStop(Rank& rank, int victim) { rank.WaitForKey("stopped " + std::to_string(victim)); }

// Resumes the last rank once all the others have come here.
void ResumeLast(Rank& rank) {
  rank.SetKey("done " + std::to_string(rank.number()));
  for (int other = 0; other < rank.size() - 1; ++other)
    rank.WaitForKey("done " + std::to_string(other));
  rank.Resume(rank.size() - 1);
}

CONFORMANCE_TEST(SIL_1, RankThatNeverCallsIsNamed, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const int absent = rank.size() - 1;
  const Exercise exercise(world, {});
  rank.StoreBarrier("created");
  if (rank.number() != absent) {
    EXPECT_TRUE(TimesOut(rank, world, exercise.op(),
                         {"100 ms", "allreduce #1", "; " + Named(absent) + " had not called"}));
  }
  rank.StoreBarrier("timed out");
}

CONFORMANCE_TEST(SIL_2, StoppedRankIsNamed, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const int victim = rank.size() - 1;
  rank.StoreBarrier("created");
  if (rank.number() == victim) return rank.Stop();
  AwaitStop(rank, victim);
  EXPECT_TRUE(
      TimesOut(rank, world, Op(PLAIT_BARRIER), {"; " + Named(victim) + " did not respond"}));
  ResumeLast(rank);
}

// The victim stops with its call posted. The others give up, and reuse their buffers.
void ResumeAfterGivingUp(Rank& rank, Memory memory) {
  const Group& world = rank.world();
  const int victim = rank.size() - 1;
  const Exercise exercise(world, {.count = kMiB, .in_place = true, .memory = memory});
  rank.StoreBarrier("created");
  if (rank.number() == victim) {
    Request request = world.Post(exercise.op());
    rank.Stop();
    if (plait_request_wait(request.get(), nullptr) == PLAIT_OK)
      EXPECT_TRUE(exercise.Verify())
          << "a resumed rank succeeded after the others had reused their buffers";
    return rank.StoreBarrier("resumed");
  }
  AwaitStop(rank, victim);
  // A backend that needs no help from the stopped process may finish instead.
  const auto timed_out = TimesOut(rank, world, exercise.op(), {Named(victim) + " did not respond"});
  EXPECT_TRUE(timed_out || exercise.Verify())
      << "with one rank stopped, the result is wrong, or else " << timed_out.message();
  exercise.input().Fill(std::byte{0xce});
  ResumeLast(rank);
  rank.StoreBarrier("resumed");
  if (memory == Memory::kPlain)
    EXPECT_TRUE(exercise.input().IsAll(std::byte{0xce}))
        << "the buffer of a collective that had ended was written when a stopped rank resumed";
}

CONFORMANCE_TEST(SIL_3, ResumedRankCannotWriteOrdinaryBuffers, .fewest_ranks = 2) {
  ResumeAfterGivingUp(rank, Memory::kPlain);
}
CONFORMANCE_TEST(SIL_3, ResumedRankTakesNoReusedSharedData, .fewest_ranks = 2,
                 .where = Where::kHost) {
  ResumeAfterGivingUp(rank, Memory::kShared);
}

enum class Moment : uint8_t { kAtFirstContact, kBeforeTheyBegin, kUnderWay };

// Rank 1 stops with a send and a receive posted. Rank 0 gives up on its own, and reuses buffers.
void ResumeAbandonedP2p(Rank& rank, Moment moment) {
  const Group& world = rank.world();
  constexpr uint64_t kBytes = 32 * kMiB;
  const Message out = Message::To(rank.number(), rank.At(1), kBytes, 0, true);
  const Message in = Message::From(rank.number(), rank.At(1), kBytes);
  const auto post = [&](std::chrono::milliseconds timeout) {
    return world.PostBatch(std::array{in.op().Timeout(timeout), out.op().Timeout(timeout)});
  };
  if (moment != Moment::kAtFirstContact) ASSERT_TRUE(PassesAround(world, kMiB));
  std::vector<Request> requests;
  rank.StoreBarrier("created");
  if (rank.number() == 1) {
    // With a deadline, since the other side may withdraw before it is matched.
    requests = post(rank.ShortTimeout());
    if (moment == Moment::kUnderWay) {
      rank.SetKey("rank 1 posted");
      rank.WaitForKey("rank 0 posted");
      plait_request_wait_for(requests[0].get(), 1, nullptr);
    }
    rank.Stop();
    if (plait_request_wait(requests[0].get(), nullptr) == PLAIT_OK)
      EXPECT_TRUE(in.Verify()) << "a resumed rank succeeded after the sender had reused its buffer";
    plait_request_wait(requests[1].get(), nullptr);
    return rank.StoreBarrier("resumed");
  }
  moment == Moment::kUnderWay ? void(rank.WaitForKey("rank 1 posted")) : AwaitStop(rank, 1);
  requests = post(kShort);
  rank.SetKey("rank 0 posted");
  for (Request& request : requests) {
    // Either may succeed: a backend can buffer a send, or work without the stopped process.
    const plait_status status = plait_request_wait(request.get(), nullptr);
    EXPECT_TRUE(status == PLAIT_OK || status == PLAIT_ERROR_TIMEOUT)
        << "a send or receive with a stopped rank should succeed or time out, but: "
        << plait_error_message();
  }
  AwaitStop(rank, 1);
  for (const Message* each : {&out, &in}) each->buffer().Fill(std::byte{7});
  rank.Resume(1);
  rank.StoreBarrier("resumed");
  EXPECT_TRUE(in.buffer().IsAll(std::byte{7}))
      << "the buffer of a receive that had ended was written when a stopped rank resumed";
}

CONFORMANCE_TEST(SIL_3, ResumedRankAndItsFirstTransfers, .fewest_ranks = 2, .most_ranks = 2) {
  ResumeAbandonedP2p(rank, Moment::kAtFirstContact);
}
CONFORMANCE_TEST(SIL_3, ResumedRankAndAbandonedTransfers, .fewest_ranks = 2, .most_ranks = 2) {
  ResumeAbandonedP2p(rank, Moment::kBeforeTheyBegin);
}
CONFORMANCE_TEST(SIL_3, ResumedRankAndTransfersUnderWay, .fewest_ranks = 2, .most_ranks = 2) {
  ResumeAbandonedP2p(rank, Moment::kUnderWay);
}

CONFORMANCE_TEST(SIL_4, GroupDeadlineAppliesToEachCall, .fewest_ranks = 2, .most_ranks = 2) {
  const Group& world = rank.world();
  const auto timeout = rank.ShortTimeout();
  world.Barrier();
  const Group group = world.Subgroup({0, 1}, {.timeout = rank.number() == 0 ? timeout : 0ms});
  if (rank.number() == 0) {
    EXPECT_TRUE(FailsWith([&] { group.Run(Message::From(0, 1, 4).op()); }, PLAIT_ERROR_TIMEOUT,
                          {std::to_string(timeout.count()) + " ms", "from rank 1"}));
  }
  rank.StoreBarrier("timed out");
}

CONFORMANCE_TEST(SIL_5, MemberThatNeverCreatesIsNamed, .fewest_ranks = 2, .most_ranks = 2) {
  const Group& world = rank.world();
  if (rank.number() == 0) {
    EXPECT_TRUE(FailsWith([&] { world.Subgroup({0, 1}, {.timeout = kShort}); }, PLAIT_ERROR_TIMEOUT,
                          {"rank 1 did not respond"}));
  }
  EXPECT_TRUE(IsUsable(world));
}

// Libraries often have a built-in timeout of 30 or 60 s, which this test's sleep outlasts.
CONFORMANCE_TEST(SIL_6, BackendHasNoTimeoutOfItsOwn, .fewest_ranks = 2, .most_ranks = 2,
                 .only = Only::kInAFullRun) {
  const Group& world = rank.world();
  const Exercise exercise(world, {.count = kMiB});
  const Message out = Message::To(rank.number(), rank.At(1), 8 * kMiB);
  const Message in = Message::From(rank.number(), rank.At(-1), 8 * kMiB);
  ASSERT_TRUE(IsUsable(world));
  if (rank.number() == 1) std::this_thread::sleep_for(65s);
  std::array ops{exercise.op(), out.op(), in.op()};
  for (Op& op : ops) op.Timeout(10min);
  WaitAll(world.PostBatch(ops));
  EXPECT_TRUE(exercise.Verify());
  EXPECT_TRUE(in.Verify());
}

}  // namespace
}  // namespace plait::conformance
