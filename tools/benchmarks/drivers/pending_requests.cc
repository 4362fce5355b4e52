// The cost of a request must not grow with the number that are pending.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <limits>

#include "testing/harness/errors.h"
#include "testing/harness/matching.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

// Even these are past the credit of ucx, so that both sizes take the same protocols.
constexpr int kFew = 10'000;
constexpr int kTimes = 16;
// A search would cost kTimes as much. Some growth is expected, since only the few fit in a cache.
constexpr double kMostGrowth = 6;

// The least of three runs, for all of this process's threads.
double CpuSeconds(const std::function<void()>& work) {
  double least = std::numeric_limits<double>::infinity();
  for (int run = 0; run < 3; ++run) {
    const std::clock_t start = std::clock();
    work();
    least = std::min(least, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return least;
}

void Report(const std::string& what, double few, double many) {
  std::printf("%-40s %.2f times the cost\n", what.c_str(), many / few);
  std::fflush(stdout);
  EXPECT_LT(many / few, kMostGrowth) << what;
}

void MeasureMatching(const std::string& backend, int size = 2) {
  EXPECT_TRUE(RunRanks(size, [&](GroupConfig config) {
    config.backend = backend;
    const Group world = Group::Create(config);
    ForEachWayToMatch(world, [&](int source, bool sends_first) {
      const double few = CpuSeconds([&] {
        for (int round = 0; round < kTimes; ++round) {
          MatchInReverse(world, kFew, source, sends_first);
        }
      });
      const double many =
          CpuSeconds([&] { MatchInReverse(world, kTimes * kFew, source, sends_first); });
      Report("rank " + std::to_string(world.rank()) + (source == 0 ? ", named" : ", any") +
                 " source, " + (sends_first ? "sends" : "receives") + " first",
             few, many);
    });
  }));
}

TEST(Matching, OnShm) { MeasureMatching("shm"); }
TEST(Matching, OnTheExample) { MeasureMatching("example"); }
TEST(Matching, OnUcx) { MeasureMatching("ucx"); }
TEST(Matching, OnMpi) { MeasureMatching("plugins/mpi/libplait_mpi.so"); }
TEST(Matching, WithinARank) { MeasureMatching("shm", 1); }

TEST(Deadlines, OneThatPasses) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const Op receive = Recv<int>(nullptr, 0, 0);
    const auto time_out = [&] {
      for (int i = 0; i < 200; ++i) {
        ASSERT_TRUE(FailsWith([&] { world.Run(Op(receive).Timeout(1ms)); }, PLAIT_ERROR_TIMEOUT));
      }
    };
    const double alone = CpuSeconds(time_out);
    const auto pending = world.PostBatch(std::vector(kTimes * kFew, Op(receive).Tag(1)));
    Report("among pending receives", alone, CpuSeconds(time_out));
  }));
}

}  // namespace
}  // namespace plait::testing
