#include "core/os/clock.h"

#include <pthread.h>

#include <condition_variable>
#include <thread>
#include <utility>

#include "core/os/per_process.h"
#include "core/os/process.h"
#include "plait/mutex.hpp"

namespace plait::core {
namespace {

struct Ticker {
  Mutex lifetime;  // Taken before `mutex`.
  int keepers PLAIT_GUARDED_BY(lifetime) = 0;
  std::thread thread PLAIT_GUARDED_BY(lifetime);

  Mutex mutex;  // Also held for writes to the clock.
  std::condition_variable changed;
  bool stopping PLAIT_GUARDED_BY(mutex) = false;
};

}  // namespace

void Clock::TickFasterUntil(Time end) {
  // With a margin, so that a loop of calls comes here rarely.
  short_until_ = std::max(short_until_.load(), end + kSlowClockTick);
  if (ceiling_.load() == kNever) return;
  Ticker& ticker = PerProcess<Ticker>();
  const MutexLock lock(ticker.mutex);
  // Lower the ceiling at once, since a suspension may come before the thread gets a core.
  if (const Time ceiling = ceiling_.load(); ceiling != kNever) {
    ceiling_ = std::min(ceiling, now() + kFastClockTick + kClockTickSlack);
  }
  ticker.changed.notify_all();
}

ClockKeeper::ClockKeeper() {
  // A forked child has no thread to raise the ceiling.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { Clock::ceiling_ = kNever; });
  Ticker& ticker = PerProcess<Ticker>();
  const MutexLock lock(ticker.lifetime);
  if (ticker.keepers == 0) {
    ticker.thread = StartThread("plait-clock", Tick);
    // A suspension may come before the thread first runs.
    MutexLock start_lock(ticker.mutex);
    ticker.changed.wait(start_lock, [] { return Clock::ceiling_.load() != kNever; });
  }
  ++ticker.keepers;
}

ClockKeeper::~ClockKeeper() {
  Ticker& ticker = PerProcess<Ticker>();
  const MutexLock lock(ticker.lifetime);
  if (--ticker.keepers > 0) return;
  {
    const MutexLock stop_lock(ticker.mutex);
    ticker.stopping = true;
  }
  ticker.changed.notify_all();
  ticker.thread.join();
}

void ClockKeeper::Tick() {
  Ticker& ticker = PerProcess<Ticker>();
  MutexLock lock(ticker.mutex);
  for (;;) {
    const Time uncapped = Clock::Uncapped();
    const Time now = std::min(uncapped, Clock::ceiling_.load());
    Clock::suspended_ = Clock::suspended_.load() + (uncapped - now);
    if (std::exchange(ticker.stopping, false)) break;
    const Clock::duration tick = now < Clock::short_until_.load() ? kFastClockTick : kSlowClockTick;
    Clock::ceiling_ = now + tick + kClockTickSlack;
    ticker.changed.notify_all();
    ticker.changed.wait_for(lock, tick);
  }
  Clock::ceiling_ = kNever;
}

}  // namespace plait::core
