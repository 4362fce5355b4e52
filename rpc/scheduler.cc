#include "rpc/scheduler.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace plait::rpc::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kWhileWaitingInterval = 50ms;
constexpr auto kLongestSleep = 1h;
constexpr uint32_t kThreadsPerDepth = 64;
constexpr size_t kMaxThreads = 4096;

struct Running {
  const Scheduler* scheduler = nullptr;
  uint32_t* pool_count = nullptr;  // Counts this thread's job, until MarkBlocked.
  uint64_t depth = 0;
};
thread_local Running running;

Time TimeUntil(Time deadline) { return std::min<Time>(deadline - Now(), kLongestSleep); }

}  // namespace

Scheduler::Scheduler(Router& router, uint32_t threads, Hooks hooks)
    : router_(router), threads_each_(threads), hooks_(std::move(hooks)) {}

bool Scheduler::is_own_thread() const { return running.scheduler == this; }
uint64_t Scheduler::depth() const { return is_own_thread() ? running.depth : 0; }

void Scheduler::Unlock(Lock& lock) {
  const bool interrupts = std::exchange(must_interrupt_, false);
  lock.unlock();
  if (interrupts) router_.Interrupt();
}

template <typename Body>
void Scheduler::WithoutLock(Lock& lock, Body body) {
  Unlock(lock);
  body();
  lock.lock();
}

void Scheduler::InterruptPoller() {
  if (!std::exchange(is_poller_waiting_, false)) return;
  must_interrupt_ = true;
  poller_->wake.notify_one();
}

void Scheduler::WakeWaiters() {
  for (Thread* waiter : waiters_) {
    if (!(*waiter->condition)()) continue;
    waiter == poller_ ? InterruptPoller() : waiter->wake.notify_one();
  }
  for (Thread* sleeper : sleepers_) {
    if (is_stopping_ || (*sleeper->condition)()) sleeper->wake.notify_one();
  }
}

std::optional<Scheduler::Queue> Scheduler::FindRunnable() {
  std::optional<Queue> oldest;
  for (PoolState& pool : pools_) {
    if (pool.running >= threads_each_) continue;
    for (auto level = pool.levels.begin(); level != pool.levels.end(); ++level) {
      const auto& [queue, threads] = level->second;
      if (queue.empty() || threads >= std::max(threads_each_, kThreadsPerDepth)) continue;
      if (!oldest || queue.front().first < oldest->level->second.queue.front().first) {
        oldest = {&pool, level};
      }
    }
  }
  return oldest;
}

void Scheduler::WakeThreadIfNeeded() {
  if (poller_ == nullptr && !waiters_.empty()) waiters_.back()->wake.notify_one();
  const bool needs_poller =
      poller_ == nullptr && waiters_.empty() && (has_events_ || poll_requests_ > 0);
  if (is_waking_ || is_stopping_ || !(needs_poller || FindRunnable())) return;
  if (!idle_.empty()) {
    idle_.back()->is_called = true;
    idle_.back()->wake.notify_one();
    idle_.pop_back();
  } else {
    try {
      if (threads_.size() == kMaxThreads) return;
      threads_.emplace_back([this] {
        hooks_.around_thread ? hooks_.around_thread([this] { ThreadMain(); }) : ThreadMain();
      });
    } catch (const std::exception&) {
      return;  // The work waits for an existing thread, or for its timeout.
    }
  }
  is_waking_ = true;
}

void Scheduler::Submit(ThreadPool pool, uint64_t depth, Job job) {
  MutexLock lock(mutex_);
  if (is_stopping_) return;
  ++jobs_;
  pools_[static_cast<size_t>(pool)].levels[depth].queue.emplace_back(++total_jobs_, std::move(job));
  const bool will_look = poller_ != nullptr && poller_->id == std::this_thread::get_id() &&
                         poller_->condition == nullptr;
  if (!will_look) WakeThreadIfNeeded();
}

void Scheduler::Wake() {
  MutexLock lock(mutex_);
  WakeWaiters();
  Unlock(lock);
}

void Scheduler::Notify() {
  MutexLock lock(mutex_);
  has_events_ = true;
  poller_ != nullptr ? InterruptPoller() : WakeThreadIfNeeded();
  Unlock(lock);
}

void Scheduler::ExpireAt(Time time) {
  MutexLock lock(mutex_);
  if (time >= due_) return;
  due_ = time;
  for (Thread* sleeper : sleepers_) sleeper->wake.notify_one();
  InterruptPoller();
  Unlock(lock);
}

void Scheduler::AddPollRequests(int change) {
  const MutexLock lock(mutex_);
  poll_requests_ += change;
  assert(poll_requests_ >= 0);
  if (change > 0) WakeThreadIfNeeded();
}

void Scheduler::MarkBlocked() {
  if (!is_own_thread() || running.pool_count == nullptr) return;
  const MutexLock lock(mutex_);
  --*std::exchange(running.pool_count, nullptr);
  WakeThreadIfNeeded();
}

void Scheduler::Poll(Lock& lock, Thread& self, Time deadline) {
  assert(poller_ == nullptr);
  poller_ = &self;
  if (!has_events_) {
    const Time until = std::min(deadline, due_);
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(TimeUntil(until));
    is_poller_waiting_ = true;
    bool waited = false;
    WithoutLock(lock, [&] { waited = router_.Wait(std::max<int64_t>(timeout.count(), 0)); });
    const auto is_interrupted = [&]() PLAIT_REQUIRES(mutex_) { return !is_poller_waiting_; };
    if (!waited) self.wake.wait_for(lock, TimeUntil(until), is_interrupted);
    is_poller_waiting_ = false;
  }
  has_events_ = false;
  const Time now = Now();
  const bool expires = now >= due_;
  if (expires) due_ = kNever;
  Time next = kNever;
  WithoutLock(lock, [&] {
    hooks_.process();
    if (expires) next = hooks_.expire(now);
  });
  due_ = std::min(due_, next);
  for (Thread* sleeper : sleepers_) {
    if (expires) sleeper->wake.notify_one();
  }
  poller_ = nullptr;
  WakeWaiters();
}

bool Scheduler::AwaitOnce(const Condition& condition, Time deadline, bool polls) {
  MutexLock lock(mutex_);
  Thread self{&condition};
  if (!polls) {
    sleepers_.push_back(&self);
    while (!is_stopping_ && !condition() && Now() < deadline) {
      // Brings a poller, which expires the calls that are due.
      if (Now() >= due_) has_events_ = true;
      WakeThreadIfNeeded();
      self.wake.wait_for(lock, TimeUntil(std::min(deadline, std::max(due_, Now() + 1ms))));
    }
    std::erase(sleepers_, &self);
  }
  waiters_.push_back(&self);
  bool holds = false;
  while (!(holds = condition()) && Now() < deadline) {
    if (poller_ == nullptr) {
      Poll(lock, self, deadline);
    } else {
      self.wake.wait_for(lock, TimeUntil(deadline));
    }
  }
  std::erase(waiters_, &self);
  WakeThreadIfNeeded();
  return holds;
}

bool Scheduler::Await(const Condition& condition, Time deadline, bool is_long) {
  if (condition()) return true;
  MarkBlocked();
  if (is_own_thread()) return AwaitOnce(condition, deadline, true);
  const Time pause = hooks_.while_waiting ? Time(kWhileWaitingInterval) : kLongestSleep;
  // After one interval a pool thread takes over polling. Leaving the group's wait at every interval
  // would keep the core's progress thread awake.
  for (; !AwaitOnce(condition, std::min(deadline, Now() + pause), !is_long); is_long = true) {
    if (Now() >= deadline) return false;
    if (hooks_.while_waiting) hooks_.while_waiting();
  }
  return true;
}

void Scheduler::Run(Lock& lock, Queue next) {
  Level& level = next.level->second;
  Job job = std::move(level.queue.front().second);
  level.queue.pop_front();
  ++level.threads;
  ++next.pool->running;
  running = {this, &next.pool->running, next.level->first + 1};
  WakeThreadIfNeeded();
  WithoutLock(lock, [&] { std::exchange(job, nullptr)(); });
  if (running.pool_count != nullptr) --*std::exchange(running.pool_count, nullptr);
  // Depth 0 is kept, since most calls have it.
  if (--level.threads == 0 && level.queue.empty() && next.level->first != 0) {
    next.pool->levels.erase(next.level);
  }
  if (--jobs_ == 0) WakeWaiters();
}

void Scheduler::ThreadMain() {
  running.scheduler = this;
  Thread self;
  MutexLock lock(mutex_);
  is_waking_ = false;
  while (!is_stopping_) {
    if (const std::optional<Queue> next = FindRunnable()) {
      Run(lock, *next);
    } else if (must_interrupt_) {
      WithoutLock(lock, [] {});
    } else if (poller_ == nullptr && waiters_.empty()) {
      Poll(lock, self, kNever);
    } else {
      WakeThreadIfNeeded();
      idle_.push_back(&self);
      self.wake.wait(lock, [&] { return std::exchange(self.is_called, false); });
      is_waking_ = false;
    }
  }
  Unlock(lock);
}

void Scheduler::Stop() {
  MutexLock lock(mutex_);
  is_stopping_ = true;
  for (Thread* thread : std::exchange(idle_, {})) {
    thread->is_called = true;
    thread->wake.notify_one();
  }
  InterruptPoller();
  std::vector<std::thread> threads = std::move(threads_);
  std::vector<decltype(Level::queue)> dropped;
  for (PoolState& pool : pools_) {
    for (auto& [depth, level] : pool.levels) dropped.push_back(std::exchange(level.queue, {}));
  }
  WithoutLock(lock, [&] {
    // First, since a running job may be waiting for the destructor of a dropped one.
    dropped.clear();
    for (std::thread& thread : threads) thread.join();
  });
  jobs_ = 0;
  WakeWaiters();
  Unlock(lock);
}

}  // namespace plait::rpc::detail
