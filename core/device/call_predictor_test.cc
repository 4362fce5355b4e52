#include "core/device/call_predictor.h"

#include <algorithm>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "core/settings/settings.h"

namespace plait::core {
namespace {

int64_t Misses(CallPredictor& predictor, const std::vector<uint64_t>& calls) {
  return std::ranges::count_if(calls, [&](uint64_t call) { return !predictor.Add(call); });
}

// With few kinds of call and long runs, as a model with many equal layers has.
TEST(CallPredictor, AnyLoopIsKnownAfterThreeSteps) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<uint64_t> step;
    for (auto runs = 1 + random() % 30; runs > 0; --runs) {
      step.insert(step.end(), 1 + random() % 40, random() % 3);
    }
    CallPredictor predictor(kCollectiveHistory);
    for (int warm_up = 0; warm_up < 3; ++warm_up) Misses(predictor, step);
    EXPECT_EQ(Misses(predictor, step), 0) << "trial " << trial;
  }
}

TEST(CallPredictor, LengthThatChangesWithEachStepCostsTwoMisses) {
  CallPredictor predictor(kCollectiveHistory);
  for (uint64_t length = 100; length < 100 + kCollectiveHistory / 32; ++length) {
    std::vector<uint64_t> step(64, length);
    step.insert(step.end(), {1, 2, 2, 3});
    const int64_t misses = Misses(predictor, step);
    EXPECT_TRUE(length == 100 || misses == 2) << misses << " at " << length;
  }
}

}  // namespace
}  // namespace plait::core
