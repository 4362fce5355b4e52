#include "core/progress/background.h"

#include <poll.h>

#include <algorithm>
#include <cstdlib>

#include "core/abi/guard.h"
#include "core/os/per_process.h"
#include "core/os/process.h"
#include "core/settings/settings.h"
#include "core/threads/cpu_share.h"

namespace plait::core {
namespace {

// Runs after the application's exit handlers, which may use its groups, and before the memberships
// say goodbye. All ranks go in the order of creation, since one rank's close may need its peer's.
[[gnu::destructor]] void CloseAllAtExit() {
  Guard([] {
    for (const auto& source : Background::AllSources()) source->CloseAtExit();
  });
}

}  // namespace

void Background::Require() {
  Background& self = PerProcess<Background>();
  if (self.started_.load(std::memory_order_relaxed)) return;
  const MutexLock lock(self.mutex_);
  self.Start();
}

void Background::Notify(ProgressSource& source, bool urgent) {
  Background& self = PerProcess<Background>();
  // An exchange, so that the thread cannot deactivate the source without seeing its new work.
  if (!source.active.exchange(true)) self.Activate(source);
  self.notified_ = true;
  if (urgent || self.parked_) {
    const MutexLock lock(self.mutex_);
    if (self.bell_) self.bell_->Ring();
  }
}

void Background::HandOver(ProgressSource& source) {
  Background& self = PerProcess<Background>();
  if (!source.active.exchange(true)) self.Activate(source);
  const MutexLock lock(self.mutex_);
  if (self.bell_) self.bell_->Ring();
}

void Background::Register(ProgressSource& source, bool needs_idle_progress) {
  CpuShare::Get();  // Now, so that no wait has to allocate.
  Background& self = PerProcess<Background>();
  const MutexLock lock(self.mutex_);
  if (needs_idle_progress) self.Start();
  std::erase_if(self.all_,
                [](const std::weak_ptr<ProgressSource>& each) { return each.expired(); });
  self.active_.reserve(self.all_.size() + 1);
  self.with_idle_progress_.reserve(self.with_idle_progress_.size() + 1);
  self.all_.push_back(source.weak_from_this());
  if (!needs_idle_progress) return;
  self.with_idle_progress_.push_back(source.shared_from_this());
  if (self.bell_) self.bell_->Ring();
}

bool Background::exiting() { return PerProcess<Background>().stopping_; }

Background::Sources Background::AllSources() {
  Background& self = PerProcess<Background>();
  Sources live;
  const MutexLock lock(self.mutex_);
  for (const std::weak_ptr<ProgressSource>& each : self.all_) {
    if (std::shared_ptr<ProgressSource> source = each.lock()) live.push_back(std::move(source));
  }
  return live;
}

void Background::DropClosed() {
  Background& self = PerProcess<Background>();
  self.WithoutWaiters();
  const MutexLock lock(self.mutex_);
  std::erase_if(self.with_idle_progress_, [](const auto& source) { return source->closed(); });
}

void Background::Activate(ProgressSource& source) {
  const MutexLock lock(mutex_);
  active_.push_back(source.shared_from_this());
  active_count_ = active_.size();
  try {
    Start();
  } catch (...) {
    Guard([] {
      Warn(Cat("operations will advance only while a thread waits: ", CurrentError().what()));
    });
  }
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
  MutexLock lock(self.mutex_);
  self.stopping_ = true;
  if (!self.thread_.joinable() || self.thread_.get_id() == std::this_thread::get_id()) return;
  self.bell_->Ring();
  std::thread thread = std::move(self.thread_);
  lock.unlock();
  thread.join();
}

Background::Sources Background::WithoutWaiters() {
  Sources found;
  const MutexLock lock(mutex_);
  found.reserve(active_.size());  // A throw below would leave the list half erased.
  std::erase_if(active_, [&](const std::shared_ptr<ProgressSource>& source) {
    if (source->has_work()) {
      if (source->waiters == 0) found.push_back(source);
      return false;
    }
    source->active.exchange(false);
    return !source->has_work() || source->active.exchange(true);
  });
  active_count_ = active_.size();
  return found;
}

bool Background::AdvanceOthers(const ProgressSource& own, Time now) {
  Background& self = PerProcess<Background>();
  if (self.active_count_ <= (own.active ? 1 : 0)) return false;
  bool changed = false;
  for (const auto& source : self.WithoutWaiters()) {
    if (source.get() != &own) changed |= source->Advance(now);
  }
  return changed;
}

void Background::Serve() {
  Time last_notified = Clock::now();
  Time last_change{};
  while (!stopping_) {
    try {
      const Time now = Clock::now();
      if (notified_.exchange(false)) last_notified = now;
      Sources sources = WithoutWaiters();
      const auto in_burst = [&](const auto& source) { return now < source->burst_ends.load(); };
      if (std::erase_if(sources, in_burst) != 0) last_notified = now;
      const bool ticking = now - last_notified < kBackgroundTickDuration;
      for (const auto& source : sources) {
        if (source->Advance(now)) last_change = Clock::now();
      }
      if (sources.empty() || Clock::now() - last_change > kBackgroundSpin) Sleep(sources, ticking);
    } catch (...) {
      Warn(Cat("the progress thread failed, and will try again: ", CurrentError().what()));
      std::this_thread::sleep_for(kBackgroundErrorPause);
    }
  }
}

void Background::Sleep(const Sources& sources, bool ticking) {
  parked_ = !ticking;
  Time until = ticking ? Clock::now() + kBackgroundTick : kNever;
  bool busy = parked_ && notified_;
  std::vector<pollfd> polled{{bell_->fd(), POLLIN, 0}};
  const auto watch = [&](const WaitSet& set) {
    for (const int descriptor : set.descriptors) polled.push_back({descriptor, POLLIN, 0});
    until = std::min(until, set.until);
  };
  for (const auto& source : sources) {
    source->sleepers.Add(*bell_);
    const std::optional<WaitSet> set = source->PrepareToSleep();
    busy |= !set;
    if (set) watch(*set);
  }
  const Sources with_idle_progress = [&] {
    const MutexLock lock(mutex_);
    return with_idle_progress_;
  }();
  for (const auto& source : with_idle_progress) {
    if (std::ranges::count(sources, source) == 0) watch(source->IdleProgress(*bell_));
  }
  if (!busy) PollUntil(polled, until);
  parked_ = false;
  for (const Sources* list : {&sources, &with_idle_progress}) {
    for (const auto& source : *list) source->sleepers.Remove(*bell_);
  }
  if (polled[0].revents != 0) bell_->Clear();
}

}  // namespace plait::core
