#include "core/engine/background.h"

#include <poll.h>

#include <algorithm>
#include <cstdlib>

#include "core/abi/guard.h"
#include "core/os/per_process.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

// Short, since the cores belong to the application.
constexpr auto kSpin = 20us;
// After a call for attention the thread looks around every tick for a while, then parks.
constexpr auto kTick = 1ms;
constexpr auto kTickFor = 50ms;

}  // namespace

void Background::Require() {
  Background& self = PerProcess<Background>();
  if (self.started_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(self.mutex_);
  self.Start();
}

void Background::Attend(Engine& engine, bool urgent) {
  Background& self = PerProcess<Background>();
  // An exchange, so that the thread cannot unlist the engine without seeing its new work.
  if (!engine.enlisted.exchange(true)) self.Enlist(engine);
  self.called_ = true;
  if (urgent || self.parked_) {
    const std::lock_guard lock(self.mutex_);
    if (self.bell_) self.bell_->Ring();
  }
}

void Background::Welcome(Engine& engine, bool tended) {
  Background& self = PerProcess<Background>();
  const std::lock_guard lock(self.mutex_);
  if (tended) self.Start();
  std::erase_if(self.live_, [](const std::weak_ptr<Engine>& each) { return each.expired(); });
  self.engines_.reserve(self.live_.size() + 1);
  self.tended_.reserve(self.tended_.size() + 1);
  self.live_.push_back(engine.weak_from_this());
  if (!tended) return;
  self.tended_.push_back(engine.shared_from_this());
  if (self.bell_) self.bell_->Ring();
}

Background::Engines Background::LiveEngines() {
  Background& self = PerProcess<Background>();
  Engines live;
  const std::lock_guard lock(self.mutex_);
  for (const std::weak_ptr<Engine>& each : self.live_) {
    if (std::shared_ptr<Engine> engine = each.lock()) live.push_back(std::move(engine));
  }
  return live;
}

void Background::DropClosed() {
  Background& self = PerProcess<Background>();
  self.Unattended();
  const std::lock_guard lock(self.mutex_);
  std::erase_if(self.tended_, [](const auto& engine) { return engine->closed(); });
}

void Background::Enlist(Engine& engine) {
  const std::lock_guard lock(mutex_);
  engines_.push_back(engine.shared_from_this());
  engine_count_ = engines_.size();
  if (Guard([&] { Start(); }) == PLAIT_OK) return;
  Guard([] { Warn(Cat("operations will advance only while a thread waits: ", LastError())); });
}

void Background::Start() {
  if (thread_.joinable() || stopping_) return;
  bell_.emplace();
  thread_ = StartThread("plait-progress", [this] { Serve(); });
  started_ = true;
  [[maybe_unused]] static const int registered = std::atexit(StopAtExit);
}

// So that no plugin is running when its own destructors do.
void Background::StopAtExit() {
  Background& self = PerProcess<Background>();
  std::unique_lock lock(self.mutex_);
  self.stopping_ = true;
  if (!self.thread_.joinable() || self.thread_.get_id() == std::this_thread::get_id()) return;
  self.bell_->Ring();
  std::thread thread = std::move(self.thread_);
  lock.unlock();
  thread.join();
}

Background::Engines Background::Unattended() {
  Engines unattended;
  const std::lock_guard lock(mutex_);
  unattended.reserve(engines_.size());  // A throw below would leave the list half erased.
  std::erase_if(engines_, [&](const std::shared_ptr<Engine>& engine) {
    if (engine->has_work()) {
      if (engine->waiters == 0) unattended.push_back(engine);
      return false;
    }
    engine->enlisted.exchange(false);
    return !engine->has_work() || engine->enlisted.exchange(true);
  });
  engine_count_ = engines_.size();
  return unattended;
}

bool Background::AdvanceOthers(const Engine& own, Time now) {
  Background& self = PerProcess<Background>();
  if (self.engine_count_ <= (own.enlisted ? 1 : 0)) return false;
  bool changed = false;
  for (const auto& engine : self.Unattended()) {
    if (engine.get() != &own) changed |= engine->Advance(now);
  }
  return changed;
}

void Background::Serve() {
  Time last_call = Clock::now();
  Time last_change{};
  while (!stopping_) {
    try {
      const Time now = Clock::now();
      if (called_.exchange(false)) last_call = now;
      const bool ticking = now - last_call < kTickFor;
      const Engines engines = Unattended();
      for (const auto& engine : engines) {
        if (engine->Advance(now)) last_change = Clock::now();
      }
      if (engines.empty() || Clock::now() - last_change > kSpin) Sleep(engines, ticking);
    } catch (...) {
      Warn(Cat("the progress thread failed, and will try again: ", CurrentError().what()));
      std::this_thread::sleep_for(100ms);
    }
  }
}

void Background::Sleep(const Engines& engines, bool ticking) {
  parked_ = !ticking;
  Time until = ticking ? Clock::now() + kTick : kNever;
  bool busy = parked_ && called_;
  std::vector<pollfd> polled{{bell_->fd(), POLLIN, 0}};
  const auto watch = [&](const Engine::Nap& nap) {
    for (const int descriptor : nap.descriptors) polled.push_back({descriptor, POLLIN, 0});
    until = std::min(until, nap.until);
  };
  for (const auto& engine : engines) {
    engine->sleepers().Add(*bell_);
    const std::optional<Engine::Nap> nap = engine->PrepareNap();
    busy |= !nap;
    if (nap) watch(*nap);
  }
  const Engines tended = [&] {
    const std::lock_guard lock(mutex_);
    return tended_;
  }();
  for (const auto& engine : tended) {
    if (std::ranges::count(engines, engine) == 0) watch(engine->Tend(*bell_));
  }
  if (!busy) PollUntil(polled, until);
  parked_ = false;
  for (const Engines* list : {&engines, &tended}) {
    for (const auto& engine : *list) engine->sleepers().Remove(*bell_);
  }
  if (polled[0].revents != 0) bell_->Clear();
}

}  // namespace plait::core
