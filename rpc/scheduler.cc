#include "rpc/scheduler.h"

#include <algorithm>
#include <utility>

namespace plait::rpc::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kPause = 50ms;
constexpr auto kLongestSleep = 1h;
constexpr uint32_t kThreadsADepth = 64;
constexpr size_t kMostThreads = 4096;

struct Running {
  const Scheduler* scheduler = nullptr;
  uint32_t* place = nullptr;  // The count that it is part of, until it yields.
  uint64_t depth = 0;
};
thread_local Running running;

Time Bounded(Time deadline) { return std::min<Time>(deadline, Clock::now() + kLongestSleep); }

}  // namespace

Scheduler::Scheduler(Transport& transport, uint32_t threads, Hooks hooks)
    : transport_(transport), threads_each_(threads), hooks_(std::move(hooks)) {}

bool Scheduler::is_own_thread() const { return running.scheduler == this; }
uint64_t Scheduler::depth() const { return is_own_thread() ? running.depth : 0; }

void Scheduler::Unlock(Lock& lock) {
  const bool rings = std::exchange(must_ring_, false);
  lock.unlock();
  if (rings) transport_.Ring();
}

void Scheduler::Interrupt() {
  if (!std::exchange(is_napping_, false)) return;
  must_ring_ = true;
  driver_->wake.notify_one();
}

void Scheduler::WakeWaiters() {
  for (Thread* waiter : waiters_) {
    if (!(*waiter->condition)()) continue;
    waiter == driver_ ? Interrupt() : waiter->wake.notify_one();
  }
  for (Thread* sleeper : sleepers_) {
    if (is_stopping_ || (*sleeper->condition)()) sleeper->wake.notify_one();
  }
}

std::optional<Scheduler::Place> Scheduler::FindRunnable() {
  std::optional<Place> oldest;
  for (LaneState& lane : lanes_) {
    if (lane.running >= threads_each_) continue;
    for (auto level = lane.levels.begin(); level != lane.levels.end(); ++level) {
      const auto& [queue, threads] = level->second;
      if (queue.empty() || threads >= std::max(threads_each_, kThreadsADepth)) continue;
      if (!oldest || queue.front().first < oldest->level->second.queue.front().first) {
        oldest = {&lane, level};
      }
    }
  }
  return oldest;
}

void Scheduler::Rebalance() {
  if (driver_ == nullptr && !waiters_.empty()) waiters_.back()->wake.notify_one();
  const bool needs_driver =
      driver_ == nullptr && waiters_.empty() && (has_events_ || attention_ > 0);
  if (is_waking_ || is_stopping_ || !(needs_driver || FindRunnable())) return;
  if (!idle_.empty()) {
    idle_.back()->is_called = true;
    idle_.back()->wake.notify_one();
    idle_.pop_back();
  } else {
    try {
      if (threads_.size() == kMostThreads) return;
      threads_.emplace_back(
          [this] { hooks_.around_thread ? hooks_.around_thread([this] { Serve(); }) : Serve(); });
    } catch (const std::exception&) {
      return;  // The work waits for a thread that there is, or for its timeout.
    }
  }
  is_waking_ = true;
}

void Scheduler::Submit(Lane lane, uint64_t depth, Job job) {
  Lock lock(mutex_);
  if (is_stopping_) return lock.unlock();
  ++jobs_;
  lanes_[static_cast<size_t>(lane)].levels[depth].queue.emplace_back(++jobs_ever_, std::move(job));
  const bool will_look =
      driving_thread_ == std::this_thread::get_id() && driver_->condition == nullptr;
  if (!will_look) Rebalance();
}

void Scheduler::Wake() {
  Lock lock(mutex_);
  WakeWaiters();
  Unlock(lock);
}

void Scheduler::Notify() {
  Lock lock(mutex_);
  has_events_ = true;
  driver_ != nullptr ? Interrupt() : Rebalance();
  Unlock(lock);
}

void Scheduler::ExpireAt(Time time) {
  Lock lock(mutex_);
  if (time >= due_) return;
  due_ = time;
  for (Thread* sleeper : sleepers_) sleeper->wake.notify_one();
  Interrupt();
  Unlock(lock);
}

void Scheduler::Attend(int change) {
  const Lock lock(mutex_);
  attention_ += change;
  if (change > 0) Rebalance();
}

void Scheduler::Yield() {
  if (!is_own_thread() || running.place == nullptr) return;
  const Lock lock(mutex_);
  --*std::exchange(running.place, nullptr);
  Rebalance();
}

void Scheduler::Drive(Lock& lock, Thread& self, Time deadline) {
  driver_ = &self;
  driving_thread_ = std::this_thread::get_id();
  if (!has_events_) {
    const Time until = Bounded(std::min(deadline, due_));
    const auto patience = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now());
    is_napping_ = true;
    Unlock(lock);
    const bool napped = transport_.Nap(std::max<int64_t>(patience.count(), 0));
    lock.lock();
    if (!napped) self.wake.wait_until(lock, until, [&] { return !is_napping_; });
    is_napping_ = false;
  }
  has_events_ = false;
  const Time now = Clock::now();
  const bool expires = now >= due_;
  if (expires) due_ = kNever;
  Unlock(lock);
  hooks_.process();
  const Time next = expires ? hooks_.expire(now) : kNever;
  lock.lock();
  due_ = std::min(due_, next);
  for (Thread* sleeper : sleepers_) {
    if (expires) sleeper->wake.notify_one();
  }
  driver_ = nullptr;
  driving_thread_ = {};
  WakeWaiters();
}

bool Scheduler::AwaitOnce(const Condition& condition, Time deadline, bool drives) {
  Lock lock(mutex_);
  Thread self{&condition};
  if (!drives) {
    sleepers_.push_back(&self);
    while (!is_stopping_ && !condition() && Clock::now() < deadline) {
      // So that a driver comes, and sees to the timeouts.
      if (Clock::now() >= due_) has_events_ = true;
      Rebalance();
      self.wake.wait_until(lock, Bounded(std::min(deadline, std::max(due_, Clock::now() + 1ms))));
    }
    std::erase(sleepers_, &self);
  }
  waiters_.push_back(&self);
  bool holds = false;
  while (!(holds = condition()) && Clock::now() < deadline) {
    if (driver_ == nullptr) {
      Drive(lock, self, deadline);
    } else {
      self.wake.wait_until(lock, Bounded(deadline));
    }
  }
  std::erase(waiters_, &self);
  Rebalance();
  return holds;
}

bool Scheduler::Await(const Condition& condition, Time deadline, bool is_long) {
  if (condition()) return true;
  Yield();
  if (is_own_thread()) return AwaitOnce(condition, deadline, true);
  const Clock::duration pause = hooks_.while_waiting ? Clock::duration(kPause) : kLongestSleep;
  // Leaving the group at every pause would keep the core's own thread awake.
  for (; !AwaitOnce(condition, std::min(deadline, Clock::now() + pause), !is_long);
       is_long = true) {
    if (Clock::now() >= deadline) return false;
    if (hooks_.while_waiting) hooks_.while_waiting();
  }
  return true;
}

void Scheduler::Run(Lock& lock, Place place) {
  Level& level = place.level->second;
  Job job = std::move(level.queue.front().second);
  level.queue.pop_front();
  ++level.threads;
  ++place.lane->running;
  running = {this, &place.lane->running, place.level->first + 1};
  Rebalance();
  Unlock(lock);
  job();
  job = nullptr;
  lock.lock();
  if (running.place != nullptr) --*std::exchange(running.place, nullptr);
  // The first is kept, since most calls are there.
  if (--level.threads == 0 && level.queue.empty() && place.level->first != 0) {
    place.lane->levels.erase(place.level);
  }
  if (--jobs_ == 0) WakeWaiters();
}

void Scheduler::Serve() {
  running.scheduler = this;
  Thread self;
  Lock lock(mutex_);
  is_waking_ = false;
  while (!is_stopping_) {
    if (const std::optional<Place> place = FindRunnable()) {
      Run(lock, *place);
    } else if (must_ring_) {
      Unlock(lock);
      lock.lock();
    } else if (driver_ == nullptr && waiters_.empty()) {
      Drive(lock, self, kNever);
    } else {
      Rebalance();
      idle_.push_back(&self);
      self.wake.wait(lock, [&] { return std::exchange(self.is_called, false); });
      is_waking_ = false;
    }
  }
  Unlock(lock);
}

void Scheduler::Stop() {
  Lock lock(mutex_);
  is_stopping_ = true;
  for (Thread* thread : std::exchange(idle_, {})) {
    thread->is_called = true;
    thread->wake.notify_one();
  }
  Interrupt();
  std::vector<std::thread> threads = std::move(threads_);
  std::vector<decltype(Level::queue)> dropped;
  for (LaneState& lane : lanes_) {
    for (auto& [depth, level] : lane.levels) dropped.push_back(std::exchange(level.queue, {}));
  }
  Unlock(lock);
  // First, since a running job may be waiting for what one of these does as it goes.
  dropped.clear();
  for (std::thread& thread : threads) thread.join();
  lock.lock();
  jobs_ = 0;
  WakeWaiters();
  Unlock(lock);
}

}  // namespace plait::rpc::detail
