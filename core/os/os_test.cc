#include <mutex>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "core/os/crowding.h"
#include "core/os/light_mutex.h"
#include "core/os/recent_time.h"

namespace plait::core {
namespace {

TEST(LightMutex, AdmitsOneThreadAtATimeAndForgetsNone) {
  constexpr int kThreads = 4;
  constexpr int kTurns = 2000;
  LightMutex mutex;
  int total = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int turn = 0; turn < kTurns; ++turn) {
        const std::lock_guard lock(mutex);
        const int seen = total;
        if (turn % 64 == 0) std::this_thread::yield();  // So that the others have to sleep.
        total = seen + 1;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(total, kThreads * kTurns);
}

TEST(LightMutex, CannotBeTriedWhileHeld) {
  LightMutex mutex;
  if (!mutex.try_lock()) FAIL() << "a new mutex is free";
  EXPECT_FALSE(mutex.try_lock());
  mutex.unlock();
  if (!mutex.try_lock()) FAIL() << "an unlocked mutex is free";
  mutex.unlock();
}

TEST(Crowding, TellsExpensiveYieldsFromSharedCores) {
  static int64_t switches = 0;
  Crowding crowding;
  const auto is_crowded_after = [&](int yields, Clock::duration each, int switches_each) {
    for (int i = 0; i < yields; ++i) {
      switches += switches_each;
      crowding.NoteYield(each, [] { return switches; });
    }
    return crowding.crowded();
  };
  constexpr int kCount = kSlowYieldsPerCheck;
  EXPECT_TRUE(is_crowded_after(1, 3us, 1));
  EXPECT_FALSE(is_crowded_after(1, 300ns, 0));
  EXPECT_FALSE(is_crowded_after(kCount, 3us, 0));
  EXPECT_TRUE(is_crowded_after(2 * kCount, 3us, 1));
}

TEST(Crowding, TellsASharedCoreFromBriefVisitors) {
  Crowding crowding;
  Time now = Clock::now();
  const auto wait = [&](int rounds, Clock::duration polls, Clock::duration yield) {
    for (int i = 0; i < rounds; ++i, now += polls + yield) {
      crowding.NotePolls(now, now + polls);
      crowding.NoteYield(yield, [] {
        static int64_t switches = 0;
        return switches += kSlowYieldsPerCheck;
      });
    }
    return crowding.shared();
  };
  EXPECT_FALSE(wait(100, 100us, 5us)) << "a thread that ticks";
  EXPECT_TRUE(wait(10, 1us, 3ms)) << "one that computes";
  EXPECT_FALSE(wait(1100, 100us, 300ns)) << "it has gone";
  EXPECT_TRUE(wait(10, 3ms, 300ns)) << "one that yielding does not reach, and that preempts";
}

TEST(RecentTime, IsNeverMoreThanAStrideBehind) {
  RecentTime recent;
  for (int stride = 0; stride < 1000; ++stride) {
    const Time before = Clock::now();
    for (uint32_t read = 1; read < kRecentTimeStride; ++read) recent.Read();
    const Time last = recent.Read();
    ASSERT_GE(last, before);
    ASSERT_LE(last, Clock::now());
  }
}

TEST(RecentTime, IsExactAgainAfterABurst) {
  RecentTime recent;
  for (int read = 0; read < 10000; ++read) recent.Read();
  const auto coarse = [] {
    timespec tick;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &tick);
    return tick.tv_nsec;
  };
  for (const auto tick = coarse(); coarse() == tick;) std::this_thread::yield();
  for (uint32_t read = 0; read < kExactReadsPerTick; ++read) {
    const Time before = Clock::now();
    ASSERT_GE(recent.Read(), before);
  }
}

}  // namespace
}  // namespace plait::core
