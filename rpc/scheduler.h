// An agent's thread pools. One thread at a time is the poller: it waits in the transport, and
// handles what arrives. A thread that waits for something polls if no other does, and a pool thread
// that has read a request runs it. So a small call wakes no thread on either side.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "plait/mutex.hpp"
#include "rpc/router.h"

namespace plait::rpc::detail {

// On the core's clock, which stands still while the process is suspended.
using Time = std::chrono::nanoseconds;
constexpr Time kNever = Time::max();
inline Time Now() { return Deadline(); }

// Each has its own limit on running jobs, so the program's code cannot hold up the agent's.
enum class ThreadPool : uint8_t { kFunctions, kContinuations, kSystem };

class Scheduler {
 public:
  // It must not throw.
  using Job = std::function<void()>;
  // Runs under this class's lock, and may take other locks. So callers must hold none of those.
  using Condition = std::function<bool()>;

  struct Hooks {
    std::function<void()> process;
    std::function<Time(Time)> expire;  // Returns when it is next due.
    std::function<void()> while_waiting;
    std::function<void(const std::function<void()>&)> around_thread;
  };

  Scheduler(Router& router, uint32_t threads, Hooks hooks);

  void Submit(ThreadPool pool, uint64_t depth, Job job);
  // False if `deadline` came first. A wait that `is_long` leaves the polling to a pool thread,
  // which can also run the requests that arrive.
  bool Await(const Condition& condition, Time deadline, bool is_long = false);
  // Polls if no other thread does, and so needs none of the pool's, which may have to wait for the
  // program before they start.
  void PollUntil(const Condition& condition) { AwaitOnce(condition, kNever, true); }
  // Call it when a waiter's condition may have come true.
  void Wake();
  // Call it when the transport has something to process.
  void Notify();
  void ExpireAt(Time time);
  // While the sum of all changes is above zero, some thread polls even if none waits.
  void AddPollRequests(int change);

  // The calling job may block from now on, so it no longer counts against its pool's limit.
  void MarkBlocked();
  // The nesting depth of the calls that this thread makes.
  uint64_t depth() const;
  bool is_own_thread() const;
  bool is_idle() const { return jobs_ == 0; }
  uint64_t total_jobs() const { return total_jobs_; }

  // Drops what is queued, and waits for what is running.
  void Stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Thread {
    const Condition* condition = nullptr;
    std::condition_variable wake{};
    bool is_called = false;
    const std::thread::id id = std::this_thread::get_id();
  };
  // A job that waits for a deeper one must leave threads for that, so each depth has its own.
  struct Level {
    std::deque<std::pair<uint64_t, Job>> queue;
    uint32_t threads = 0;
  };
  struct PoolState {
    std::map<uint64_t, Level> levels;
    uint32_t running = 0;
  };
  struct Queue {
    PoolState* pool;
    std::map<uint64_t, Level>::iterator level;
  };

  bool AwaitOnce(const Condition& condition, Time deadline, bool polls);
  void ThreadMain();
  void Run(Lock& lock, Queue queue) PLAIT_REQUIRES(mutex_);
  void Poll(Lock& lock, Thread& self, Time deadline) PLAIT_REQUIRES(mutex_);
  std::optional<Queue> FindRunnable() PLAIT_REQUIRES(mutex_);
  void WakeWaiters() PLAIT_REQUIRES(mutex_);
  void WakeThreadIfNeeded() PLAIT_REQUIRES(mutex_);
  void InterruptPoller() PLAIT_REQUIRES(mutex_);
  // These also send a pending interrupt, which the transport must not be given under the lock.
  void Unlock(Lock& lock) PLAIT_REQUIRES(mutex_);
  template <typename Body>
  void WithoutLock(Lock& lock, Body body) PLAIT_REQUIRES(mutex_);

  Router& router_;
  const uint32_t threads_each_;
  const Hooks hooks_;
  std::atomic<uint64_t> jobs_ = 0;
  std::atomic<uint64_t> total_jobs_ = 0;

  Mutex mutex_;
  std::array<PoolState, 3> pools_ PLAIT_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Thread*> idle_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Thread*> waiters_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Thread*> sleepers_ PLAIT_GUARDED_BY(mutex_);  // Waiters that do not poll.
  Thread* poller_ PLAIT_GUARDED_BY(mutex_) = nullptr;
  bool is_poller_waiting_ PLAIT_GUARDED_BY(mutex_) = false;
  bool must_interrupt_ PLAIT_GUARDED_BY(mutex_) = false;
  bool has_events_ PLAIT_GUARDED_BY(mutex_) = false;
  bool is_waking_ PLAIT_GUARDED_BY(mutex_) = false;  // A thread is on its way to look for work.
  bool is_stopping_ PLAIT_GUARDED_BY(mutex_) = false;
  int64_t poll_requests_ PLAIT_GUARDED_BY(mutex_) = 0;
  Time due_ PLAIT_GUARDED_BY(mutex_) = kNever;
};

}  // namespace plait::rpc::detail
