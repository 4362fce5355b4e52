#include <array>
#include <cfenv>
#include <filesystem>
#include <fstream>
#include <latch>
#include <map>
#include <thread>

#include <gtest/gtest.h>

#include "core/os/process.h"
#include "core/settings/settings.h"
#include "core/threads/cpu_share.h"
#include "core/threads/parallel.h"

namespace plait::core {
namespace {

// Makes those files, in a directory of the test's own, and returns that.
std::string Root(const std::map<std::string, std::string>& files) {
  const std::string root =
      testing::TempDir() + testing::UnitTest::GetInstance()->current_test_info()->name();
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
    std::ofstream(root + name) << text;
  }
  return root;
}

TEST(CpuQuota, IsTheTightestOfVersionTwosParents) {
  const CpuQuota quota(Root({{"/proc/self/cgroup", "0::/pod/job\n"},
                             {"/sys/fs/cgroup/pod/job/cpu.max", "max 100000\n"},
                             {"/sys/fs/cgroup/pod/cpu.max", "250000 100000\n"},
                             {"/sys/fs/cgroup/pod/cpu.stat", "nr_periods 9\nnr_throttled 7\n"},
                             {"/sys/fs/cgroup/cpu.max", "800000 100000\n"}}));
  EXPECT_EQ(quota.processors(), 2.5);
  EXPECT_EQ(quota.TimesThrottled(), 7U);
}

TEST(CpuQuota, IsFoundInAContainerOfVersionOne) {
  const CpuQuota quota(Root({{"/proc/self/cgroup", "3:cpuset:/a\n2:cpu,cpuacct:/docker/5f\n0::/\n"},
                             {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                             {"/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}));
  EXPECT_EQ(quota.processors(), 0.5);
}

TEST(CpuShare, IsShortWhileThrottledOrQueueing) {
  static bool queueing = false;
  CpuShare share(CpuQuota(Root({{"/proc/self/cgroup", "0::/\n"},
                                {"/sys/fs/cgroup/cpu.max", "400000 100000\n"},
                                {"/sys/fs/cgroup/cpu.stat", "nr_throttled 3\n"}})),
                 [] { return queueing; });
  Time now = Clock::now();
  EXPECT_FALSE(share.IsShort(now));
  Root({{"/sys/fs/cgroup/cpu.stat", "nr_throttled 4\n"}});
  EXPECT_TRUE(share.IsShort(now += 1s));
  EXPECT_TRUE(share.IsShort(now += 1s));
  EXPECT_FALSE(share.IsShort(now += kThrottledMemory));
  queueing = true;
  EXPECT_FALSE(share.IsShort(now += 1s));
  EXPECT_TRUE(share.IsShort(now += 1s));
  queueing = false;
  EXPECT_FALSE(share.IsShort(now += 1s));

  share.Note(2, 1, /*contested=*/false);
  EXPECT_FALSE(share.IsShort(now));
  EXPECT_EQ(share.processors(), 1);
  EXPECT_EQ(share.processors_for_pool(), 2) << "half of the quota";
  share.Note(8, 4, /*contested=*/true);
  EXPECT_TRUE(share.IsShort(now));
}

bool HasWorkers() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    if (std::ifstream(thread.path() / "comm") >> name && name == "plait-worker") return true;
  }
  return false;
}

// Each part waits for the others, so they must be on three threads.
TEST(Parallel, RunsEachPartOnceInTheCallersRoundingMode) {
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    struct Parts {
      std::latch together{3};
      std::array<int, 3> modes{-1, -1, -1};
    } parts;
    std::fesetround(mode);
    RunInParallel(
        3,
        [](void* argument, uint32_t index) {
          static_cast<Parts*>(argument)->together.arrive_and_wait();
          static_cast<Parts*>(argument)->modes.at(index) = std::fegetround();
        },
        &parts);
    EXPECT_EQ(parts.modes, (std::array{mode, mode, mode}));
    // The workers end by themselves, and the last round starts new ones.
    while (mode == FE_UPWARD && HasWorkers()) std::this_thread::sleep_for(10ms);
  }
}

TEST(Parallel, TakesTheApplicationsPoolButNeverInTheBackground) {
  static constexpr plait_thread_pool kPool{
      .size = [](void* /*context*/) { return 3U; },
      .run = [](void* /*context*/, uint32_t count, void (*work)(void*, uint32_t),
                void* argument) { work(argument, count + 40); }};
  SetThreadPool(&kPool);
  EXPECT_EQ(UsableThreads(2), 2U);
  EXPECT_EQ(UsableThreads(8), 3U);
  StartThread("plait-test", [] { EXPECT_EQ(UsableThreads(8), 1U); }).join();
  uint32_t seen = 0;
  RunInParallel(
      2, [](void* argument, uint32_t index) { *static_cast<uint32_t*>(argument) = index; }, &seen);
  EXPECT_EQ(seen, 42U);
  SetThreadPool(nullptr);
  EXPECT_EQ(UsableThreads(100), kMaxThreads);
}

}  // namespace
}  // namespace plait::core
