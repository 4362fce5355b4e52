#include "core/os/clock.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/os/per_process.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

constexpr Clock::duration kSlowTick = 1s;
constexpr Clock::duration kFastTick = 100ms;
// How late a tick may be on a busy machine before the clock waits for it.
constexpr Clock::duration kTickSlack = 150ms;

struct Ticker {
  std::mutex lifetime;  // Guards `keepers` and `thread`.
  int keepers = 0;
  std::thread thread;

  std::mutex mutex;  // Guards `stopping`, and writes to the clock.
  std::condition_variable changed;
  bool stopping = false;
};

}  // namespace

void Clock::TickFasterUntil(Time end) {
  // With a margin, so that a loop of calls comes here rarely.
  short_until_ = std::max(short_until_.load(), end + kSlowTick);
  if (ceiling_.load() == kNever) return;
  Ticker& ticker = PerProcess<Ticker>();
  const std::lock_guard lock(ticker.mutex);
  // At once, since a suspension may come before the thread gets a core.
  if (const Time ceiling = ceiling_.load(); ceiling != kNever) {
    ceiling_ = std::min(ceiling, now() + kFastTick + kTickSlack);
  }
  ticker.changed.notify_all();
}

ClockKeeper::ClockKeeper() {
  // A forked child has no thread to raise the ceiling.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { Clock::ceiling_ = kNever; });
  Ticker& ticker = PerProcess<Ticker>();
  const std::lock_guard lock(ticker.lifetime);
  if (ticker.keepers == 0) {
    ticker.stopping = false;
    ticker.thread = StartThread("plait-clock", Tick);
    // A suspension may come before the thread first runs.
    std::unique_lock start_lock(ticker.mutex);
    ticker.changed.wait(start_lock, [] { return Clock::ceiling_.load() != kNever; });
  }
  ++ticker.keepers;
}

ClockKeeper::~ClockKeeper() {
  Ticker& ticker = PerProcess<Ticker>();
  const std::lock_guard lock(ticker.lifetime);
  if (--ticker.keepers > 0) return;
  {
    const std::lock_guard stop_lock(ticker.mutex);
    ticker.stopping = true;
  }
  ticker.changed.notify_all();
  ticker.thread.join();
}

void ClockKeeper::Tick() {
  Ticker& ticker = PerProcess<Ticker>();
  std::unique_lock lock(ticker.mutex);
  for (;;) {
    const Time uncapped = Clock::Uncapped();
    const Time now = std::min(uncapped, Clock::ceiling_.load());
    Clock::suspended_ = Clock::suspended_.load() + (uncapped - now);
    if (ticker.stopping) break;
    const Clock::duration tick = now < Clock::short_until_.load() ? kFastTick : kSlowTick;
    Clock::ceiling_ = now + tick + kTickSlack;
    ticker.changed.notify_all();
    ticker.changed.wait_for(lock, tick);
  }
  Clock::ceiling_ = kNever;
}

}  // namespace plait::core
