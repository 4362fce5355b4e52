// What the conformance suite's section on training leaves out, since no backend affects it.
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <new>
#include <utility>

#include "plait/ddp.hpp"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace {

// The linker sends the reducer's posts and waits through here.
struct Tap {
  bool in_core = false;
  uint64_t allocations = 0;  // Outside the core.
  uint64_t posts = 0;
  plait_request* barrier = nullptr;
  plait_status (*after_barrier)() = nullptr;
};
thread_local Tap tap;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, misc-use-internal-linkage)
extern "C" {
decltype(plait_group_post) __real_plait_group_post;
decltype(plait_request_wait_for) __real_plait_request_wait_for;

plait_status __wrap_plait_group_post(plait_group* group, const plait_op* op,
                                     plait_request** request) {
  tap.in_core = true;
  const plait_status status = __real_plait_group_post(group, op, request);
  tap.in_core = false;
  ++tap.posts;
  tap.barrier = op->kind == PLAIT_BARRIER ? *request : nullptr;
  return status;
}

plait_status __wrap_plait_request_wait_for(plait_request* request, uint64_t ms,
                                           plait_result* result) {
  tap.in_core = true;
  const plait_status status = __real_plait_request_wait_for(request, ms, result);
  tap.in_core = false;
  const bool tampers = status == PLAIT_OK && request == tap.barrier && tap.after_barrier != nullptr;
  return tampers ? std::exchange(tap.after_barrier, nullptr)() : status;
}
}
// NOLINTEND(bugprone-reserved-identifier, misc-use-internal-linkage)

void* operator new(size_t bytes) {
  tap.allocations += tap.in_core ? 0 : 1;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace plait::ddp {
namespace {

using plait::testing::FailsWith;
using Numbers = std::vector<size_t>;

void OnRanks(int size, const std::function<void(const Group&)>& body) {
  EXPECT_TRUE(plait::testing::RunRanks(
      size, [&](const GroupConfig& config) { body(Group::Create(config)); }));
}

std::vector<Parameter> Alike(size_t count) {
  return std::vector<Parameter>(count, {"p", PLAIT_FLOAT32, 16});
}

float& First(const Reducer& reducer, size_t parameter) {
  return *static_cast<float*>(reducer.gradient(parameter).get());
}

void Step(Reducer& reducer, const Numbers& order, float value) {
  for (const size_t i : order) {
    First(reducer, i) = value;
    reducer.Ready(i);
  }
  reducer.Finish();
}

std::vector<Numbers> BucketsOf(const Reducer& reducer) {
  std::vector<Numbers> buckets;
  for (const Bucket& bucket : reducer.buckets()) buckets.push_back(bucket.parameters);
  return buckets;
}

TEST(Reducer, NamesTheFirstDifferenceOnEveryRank) {
  OnRanks(3, [](const Group& world) {
    const auto refuses = [&](const Parameter& odd, const std::vector<std::string>& words) {
      std::vector<Parameter> parameters = Alike(3);
      if (world.rank() == 2) parameters[1] = parameters[2] = odd;
      return FailsWith([&] { Reducer(world, parameters); }, PLAIT_ERROR_MISMATCH, words);
    };
    EXPECT_TRUE(refuses({"odd", PLAIT_FLOAT64, 16}, {"tensor 1", "rank 0 has \"p\" (16 float32)",
                                                     "rank 2 has \"odd\" (16 float64)"}));
    EXPECT_TRUE(refuses({"odd", PLAIT_FLOAT32, 16, "[4, 4]"}, {"as [4, 4]"}));
    EXPECT_TRUE(refuses({.name = "odd", .count = 16, .frozen = true}, {"frozen"}));
    EXPECT_TRUE(FailsWith([&] { Reducer(world, Alike(world.rank())); }, PLAIT_ERROR_MISMATCH,
                          {"rank 0 has nothing", "rank 0 has 0 and rank 1 has 1"}));
    EXPECT_TRUE(FailsWith([&] { Reducer(world, Alike(1), {world.rank() + 1U}); },
                          PLAIT_ERROR_MISMATCH, {"buckets of 1 bytes"}));
    EXPECT_TRUE(FailsWith([&] { Reducer(world, {{"n", PLAIT_INT32, 1}}); }, PLAIT_ERROR_INVALID,
                          {"\"n\"", "floating-point"}));
    world.Barrier();
  });
}

TEST(Reducer, RefusesMisuseAndGoesOn) {
  OnRanks(2, [](const Group& world) {
    Reducer reducer(world,
                    {{"dense", PLAIT_FLOAT32, 1}, {.name = "cold", .count = 1, .frozen = true}});
    First(reducer, 0) = static_cast<float>(world.rank());
    reducer.Ready(0);
    EXPECT_TRUE(FailsWith([&] { reducer.Ready(0); }, PLAIT_ERROR_INVALID, {"\"dense\" was ready"}));
    EXPECT_TRUE(FailsWith([&] { reducer.Ready(1); }, PLAIT_ERROR_INVALID, {"frozen"}));
    EXPECT_TRUE(FailsWith([&] { reducer.Ready(2); }, PLAIT_ERROR_INVALID, {"no parameter 2"}));
    EXPECT_TRUE(FailsWith([&] { reducer.Ready(1, Rows{}); }, PLAIT_ERROR_INVALID, {"is dense"}));
    EXPECT_TRUE(FailsWith([&] { reducer.Join(); }, PLAIT_ERROR_INVALID, {"within a step"}));
    reducer.Finish();
    EXPECT_EQ(First(reducer, 0), 0.5);
  });
}

TEST(Reducer, RebuildsItsBucketsInTheOrderOfArrival) {
  OnRanks(2, [](const Group& world) {
    Reducer reducer(world, Alike(5), {128});
    EXPECT_EQ(BucketsOf(reducer), (std::vector<Numbers>{{4, 3}, {2, 1}, {0}}));
    Step(reducer, world.rank() == 0 ? Numbers{0, 2, 4, 1, 3} : Numbers{2, 0, 1, 3}, 3);
    EXPECT_EQ(BucketsOf(reducer), (std::vector<Numbers>{{2, 0}, {1, 3}, {4}}));
    EXPECT_EQ(First(reducer, 3), 3);
    EXPECT_EQ(First(reducer, 4), 1.5);

    // The handshake and the first bucket, before the other gradients exist.
    tap.posts = 0;
    reducer.Ready(0);
    EXPECT_EQ(tap.posts, 0);
    reducer.Ready(2);
    EXPECT_EQ(tap.posts, 2);
    reducer.Finish();
    const Timings timings = reducer.timings();
    EXPECT_GT(timings.overlap.count(), 0);
    EXPECT_LE(timings.overlap, std::min(timings.compute, timings.communication));
  });
}

TEST(Reducer, PutsOddSizesLastInABucket) {
  OnRanks(1, [](const Group& world) {
    std::vector<Parameter> parameters = Alike(4);
    parameters[2].count = 3;
    EXPECT_EQ(BucketsOf(Reducer(world, parameters)), (std::vector<Numbers>{{3, 1, 0, 2}}));
  });
}

TEST(Reducer, RelocatesOnOneRankWithinAStep) {
  OnRanks(2, [](const Group& world) {
    Reducer reducer(world, Alike(4), {128});
    Step(reducer, {3, 2, 1, 0}, 0);
    for (const size_t i : {3, 2, 1, 0}) {
      First(reducer, i) = static_cast<float>(10 * i + world.rank());
      if (i != 0) reducer.Ready(i);
    }
    const std::shared_ptr<void> old = reducer.gradient(0);
    EXPECT_TRUE(FailsWith([&] { reducer.Relocate(1); }, PLAIT_ERROR_INVALID, {"was ready"}));
    if (world.rank() == 1) reducer.Relocate(0);
    reducer.Ready(0);
    reducer.Finish();
    for (const size_t i : {3, 2, 1, 0}) EXPECT_EQ(First(reducer, i), 10 * i + 0.5);
    if (world.rank() == 0) return;
    EXPECT_EQ(*static_cast<float*>(old.get()), 1);
    EXPECT_EQ(old.use_count(), 1) << "the other bucket still keeps the old memory";
  });
}

TEST(Reducer, ACarriedGradientCountsOnlyWhereAnotherRankUsedIt) {
  OnRanks(2, [](const Group& world) {
    Reducer reducer(world, Alike(2));
    First(reducer, 0) = First(reducer, 1) = static_cast<float>(1 + world.rank());
    reducer.Carry(0);
    world.rank() == 0 ? reducer.Carry(1) : reducer.Ready(1);
    reducer.Finish();
    EXPECT_FALSE(reducer.used(0));
    EXPECT_TRUE(reducer.used(1));
    EXPECT_EQ(First(reducer, 1), 1.5);
  });
}

TEST(Reducer, NamesARankThatIsStillAtItsLastBatch) {
  OnRanks(2, [](const Group& world) {
    Reducer reducer(world, Alike(1));
    if (world.rank() == 1) reducer.ContinueLastStep();
    try {
      Step(reducer, {0}, 1);
      ADD_FAILURE() << "two batches were averaged";
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("rank 1 is in a further"), std::string::npos);
    }
  });
}

TEST(Reducer, AForkedChildGetsItsOwnBuckets) {
  OnRanks(1, [](const Group& world) {
    Reducer reducer(world, Alike(1), {.copy_on_fork = true});
    Step(reducer, {0}, 3);
    const pid_t child = fork();
    if (child == 0) _exit(static_cast<int>(std::exchange(First(reducer, 0), 7)));
    First(reducer, 0) = 5;
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), 3);
    EXPECT_EQ(First(reducer, 0), 5);
  });
}

TEST(Reducer, AllocatesNothingAfterItsFirstSteps) {
  OnRanks(2, [](const Group& world) {
    Reducer reducer(world, Alike(6), {128});
    const Numbers order{1, 0, 5, 3, 2};
    for (int step = 0; step < 2; ++step) Step(reducer, order, 1);
    const void* const place = reducer.gradient(0).get();
    tap.allocations = 0;
    for (int step = 0; step < 100; ++step) Step(reducer, order, 1);
    EXPECT_EQ(tap.allocations, 0);
    EXPECT_EQ(reducer.gradient(0).get(), place);
  });
}

TEST(Reducer, BroadcastsSmallTensorsTogether) {
  OnRanks(3, [](const Group& world) {
    Reducer reducer(world, {});
    std::vector<std::vector<int32_t>> tensors;
    std::vector<std::span<std::byte>> spans;
    for (int i = 0; i < 300; ++i) {
      tensors.emplace_back(i == 100 ? 1 << 20 : i * 31, i + 1000 * world.rank());
      spans.push_back(std::as_writable_bytes(std::span(tensors.back())));
    }
    tap.posts = 0;
    reducer.Broadcast(spans);
    EXPECT_EQ(tap.posts, 4) << "the handshake, the large one, and two packs";
    for (int i = 0; i < 300; ++i) {
      ASSERT_EQ(std::ranges::count(tensors[i], i), std::ssize(tensors[i]));
    }
  });
}

TEST(Reducer, NamesARankThatFinishedWithoutJoining) {
  for (const bool leaves : {true, false}) {
    OnRanks(3, [&](const Group& world) {
      Reducer reducer(world, Alike(4), {64});
      Step(reducer, {0, 1, 2, 3}, 1);
      const plait_status status = leaves ? PLAIT_ERROR_PEER_LOST : PLAIT_ERROR_MISMATCH;
      if (world.rank() != 1) {
        EXPECT_TRUE(FailsWith([&] { Step(reducer, {0, 1, 2, 3}, 1); }, status,
                              {"step 2", "rank 1", "finished its batches"}));
      } else if (!leaves) {
        EXPECT_TRUE(FailsWith(
            [&] { world.Run(Allreduce(&First(reducer, 0), &First(reducer, 0), 1)); }, status));
      }
    });
  }
}

TEST(Reducer, LeavingAStepTellsTheOthers) {
  for (const bool is_destroyed : {true, false}) {
    OnRanks(2, [&](const Group& world) {
      std::optional<Reducer> reducer(std::in_place, world, Alike(2), Options{64});
      const Group beside = world.Subgroup({0, 1});
      if (world.rank() == 0) {
        reducer->Ready(1);
        is_destroyed ? reducer.reset() : reducer->Abandon("it left");
      } else {
        EXPECT_TRUE(FailsWith([&] { Step(*reducer, {1, 0}, 1); }, PLAIT_ERROR_ABORTED,
                              {"rank 0", "it left"}));
      }
      beside.Barrier();
    });
  }
}

// Rank 2 leaves after a step's barrier, which rank 0 gets through and rank 1 does not.
TEST(Reducer, AStepThatOneSurvivorFinishedIsWholeOnAll) {
  OnRanks(3, [](const Group& world) {
    Reducer reducer(world, Alike(2), {64});
    const Group beside = world.Subgroup({0, 1, 2});
    const auto step = [&] { Step(reducer, {0, 1}, static_cast<float>(world.rank())); };
    if (world.rank() == 1) {
      tap.after_barrier = []() -> plait_status { return PLAIT_ERROR_PEER_LOST; };
    }
    EXPECT_EQ(static_cast<bool>(FailsWith(step, PLAIT_ERROR_PEER_LOST)), world.rank() == 1);
    beside.Barrier();
    if (world.rank() == 2) return;
    const Group survivors = world.Shrink();
    EXPECT_EQ(reducer.steps(), world.rank() == 1 ? 0 : 1);
    EXPECT_EQ(reducer.Recover(survivors), world.rank() == 1);
    EXPECT_EQ(reducer.steps(), 1);
    if (world.rank() == 1) EXPECT_EQ(First(reducer, 0), 1);
    EXPECT_EQ(BucketsOf(reducer), (std::vector<Numbers>{{0}, {1}}));
    step();
    EXPECT_EQ(First(reducer, 0), 0.5);
  });
}

// Rank 0 is the newcomer, and so not the root. Its reducer is made on a group of one.
void OnNewcomerAndSurvivors(const std::vector<Parameter>& newcomer,
                            const std::function<void(Group&, Reducer&)>& body) {
  EXPECT_TRUE(plait::testing::RunRanks(3, [&](const GroupConfig& config) {
    Group world = Group::Create(config);
    const Group before = world.Subgroup(world.rank() == 0 ? std::vector{0} : std::vector{1, 2});
    Reducer reducer(before, world.rank() == 0 ? newcomer : Alike(3), {64});
    for (int step = 0; step < 2 && world.rank() != 0; ++step) Step(reducer, {1, 0, 2}, 0);
    body(world, reducer);
  }));
}

TEST(Reducer, GivesANewcomerTheRootsStepsAndBuckets) {
  OnNewcomerAndSurvivors(Alike(3), [](Group& world, Reducer& reducer) {
    EXPECT_TRUE(FailsWith([&] { reducer.Regroup(world, 3); }, PLAIT_ERROR_INVALID));
    reducer.Regroup(world, 1);
    EXPECT_EQ(reducer.steps(), 2);
    EXPECT_EQ(BucketsOf(reducer), (std::vector<Numbers>{{1}, {0}, {2}}));
    Step(reducer, {0, 1, 2}, static_cast<float>(world.rank()));
    EXPECT_EQ(First(reducer, 2), 1);
  });
}

TEST(Reducer, RefusesOnlyTheNewcomerWhoseModelDiffers) {
  OnNewcomerAndSurvivors(Alike(4), [](Group& world, Reducer& reducer) {
    const auto regroup = [&] { reducer.Regroup(world, 1); };
    if (world.rank() == 0) {
      EXPECT_TRUE(FailsWith(regroup, PLAIT_ERROR_MISMATCH, {"rank 1 has 3 and rank 0 has 4"}));
      return;
    }
    EXPECT_THROW(regroup(), Error);
    world = world.Shrink();
    reducer.Regroup(world, 0);
    Step(reducer, {0, 1, 2}, static_cast<float>(world.rank()));
    EXPECT_EQ(reducer.steps(), 3);
    EXPECT_EQ(First(reducer, 2), 0.5);
  });
}

// Until rank 3 has gone, and for ten steps more. Returns the sum of the averages.
double TrainThroughALoss(Group& group, Reducer& reducer) {
  double weight = 0;
  for (uint64_t last = UINT64_MAX; reducer.steps() < last;) {
    try {
      Step(reducer, {0, 1, 2}, static_cast<float>(reducer.steps() % 7 + group.rank()));
    } catch (const Error&) {
      group = group.Shrink();
      const bool is_whole = reducer.Recover(group);
      last = reducer.steps() + 10;
      if (!is_whole) continue;
    }
    weight += First(reducer, 0) + First(reducer, 2);
  }
  return weight;
}

TEST(Reducer, SurvivorsStayAlikeWheneverARankLeaves) {
  for (int trial = 0; trial < 12; ++trial) {
    EXPECT_TRUE(plait::testing::RunRanks(4, [&](const GroupConfig& config) {
      Group group = Group::Create(config);
      Reducer reducer(group, Alike(3), {64});
      if (config.rank == 3) {
        Step(reducer, {0, 1, 2}, 0);
        signal(SIGALRM, [](int) { _exit(0); });
        const itimerval soon{{}, {0, 500 + 371 * trial}};
        setitimer(ITIMER_REAL, &soon, nullptr);
      }
      const double own = TrainThroughALoss(group, reducer);
      std::array<double, 3> all{};
      group.Run(Allgather(&own, all.data(), 1));
      EXPECT_EQ(std::ranges::count(all, own), 3);
    }));
  }
}

}  // namespace
}  // namespace plait::ddp
