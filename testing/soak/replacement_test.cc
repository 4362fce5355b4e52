// Two ranks outlive a third that is killed and replaced, again and again. They must end with the
// memory, mappings, descriptors and threads that they had near the start.
#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <vector>

#include <gflags/gflags.h>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"
#include "testing/soak/usage.h"

DEFINE_string(backend, "shm", "The backend's name or path.");
DEFINE_int32(replacements, 1000, "How many to make after the warm-up.");

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

constexpr int kWarmUp = 10;
constexpr int kSamples = 10;
constexpr int64_t kHeapSlack = 32768;

void Sum(const Group& group) {
  std::vector<int> values(10000, 1);
  group.Run(Allreduce(values.data(), values.data(), values.size()));
  EXPECT_EQ(values.back(), group.size());
}

void WorkAndDie(const Group& group) {
  Sum(group);
  group.Barrier();
  if (!::testing::Test::HasFailure()) std::raise(SIGKILL);
}

void OutliveOne(Group& group) {
  while (group.size() < 3) {
    group.Waiting(1s);
    if (Group grown = group.Admit()) group = std::move(grown);
  }
  Sum(group);
  EXPECT_TRUE(FailsWith(
      [&] {
        for (;;) group.Barrier();
      },
      PLAIT_ERROR_PEER_LOST));
  group = group.Shrink();
  Sum(group);  // A backend may allocate on first use, and every sample must include that.
}

// A new rank 0 starts its store in the background. Only a newcomer that has come shows it is up.
Usage UsageWhileOneWaits(const Group& group) {
  EXPECT_EQ(group.Waiting(40s), 1);
  return Usage::Now();
}

// At any one moment the last group may still be closing. A leak raises the least of several.
Usage LeastUsage(Group& group) {
  Usage least = UsageWhileOneWaits(group);
  for (int i = 0; i < kSamples; ++i) {
    const Usage now = UsageWhileOneWaits(group);
    OutliveOne(group);
    least = {std::min(least.heap_bytes, now.heap_bytes), std::min(least.mappings, now.mappings),
             std::min(least.descriptors, now.descriptors), std::min(least.threads, now.threads)};
  }
  return least;
}

void Survive(const GroupConfig& config) {
  Group group = Group::Create(config);
  group.Listen();
  if (config.rank == 0) return WorkAndDie(group);
  for (int i = 0; i <= kWarmUp; ++i) OutliveOne(group);
  const Usage before = LeastUsage(group);
  for (int i = 0; i < FLAGS_replacements && !::testing::Test::HasFailure(); ++i) OutliveOne(group);
  const Usage after = LeastUsage(group);
  std::printf("Rank %d grew by %ld heap bytes, %ld mappings, %ld descriptors and %ld threads\n",
              config.rank, after.heap_bytes - before.heap_bytes, after.mappings - before.mappings,
              after.descriptors - before.descriptors, after.threads - before.threads);
  before.ExpectNoGrowth(after, kHeapSlack);
  group.Barrier();
}

TEST(Replacements, LeaveTheSurvivorsAsTheyWere) {
  const std::string url = FreshTcpUrl();
  std::array<pid_t, 3> founders{};
  for (int rank = 0; rank < 3; ++rank) {
    founders[rank] = Fork([&] {
      Survive(
          {.backend = FLAGS_backend, .timeout = 40s, .rendezvous = url, .rank = rank, .size = 3});
    });
  }
  ASSERT_EQ(Reap(founders[0]), SIGKILL);
  for (int i = 0; i < kWarmUp + 2 * kSamples + FLAGS_replacements; ++i) {
    const pid_t replacement = Fork([&] {
      // Every other one is rank 0, and so takes over the listening.
      WorkAndDie(
          Group::Join({.timeout = 40s, .rendezvous = url, .rank = i % 2 == 0 ? 0 : 3, .size = 4}));
    });
    ASSERT_EQ(Reap(replacement), SIGKILL) << "replacement " << i;
  }
  EXPECT_EQ(Reap(founders[1]), 0);
  EXPECT_EQ(Reap(founders[2]), 0);
}

}  // namespace
}  // namespace plait::testing

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  return RUN_ALL_TESTS();
}
