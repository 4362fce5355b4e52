// An agent's threads. One thread at a time is the driver: it waits in the group, and handles what
// arrives. Whoever waits for something drives if nobody else does, and an idle thread that has read
// a request runs it. So a small call wakes no thread on either side.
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

#include "rpc/clock.h"
#include "rpc/transport.h"

namespace plait::rpc::detail {

// Each has its own threads, so the program's code cannot hold up the agent's.
enum class Lane : uint8_t { kFunctions, kContinuations, kSystem };

class Scheduler {
 public:
  // It must not throw.
  using Job = std::function<void()>;
  // It may take the other parts' locks. So they never call this class with one held.
  using Condition = std::function<bool()>;

  struct Hooks {
    std::function<void()> process;
    std::function<Time(Time)> expire;  // Returns when it is next due.
    std::function<void()> while_waiting;
    std::function<void(const std::function<void()>&)> around_thread;
  };

  Scheduler(Transport& transport, uint32_t threads, Hooks hooks);

  void Submit(Lane lane, uint64_t depth, Job job);
  // False if `deadline` came first. One that `is_long` leaves the driving to a thread that can also
  // run what arrives.
  bool Await(const Condition& condition, Time deadline, bool is_long = false);
  // A condition may have come true.
  void Wake();
  // There is something to process.
  void Notify();
  void ExpireAt(Time time);
  // While this sum is above zero, some thread drives.
  void Attend(int change);

  // The calling job may block from now on, and gives up its place.
  void Yield();
  // That of the calls which this thread makes.
  uint64_t depth() const;
  bool is_own_thread() const;
  bool is_idle() const { return jobs_ == 0; }
  uint64_t jobs_ever() const { return jobs_ever_; }

  // Drops what is queued, and waits for what is running.
  void Stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Thread {
    const Condition* condition = nullptr;
    std::condition_variable wake{};
    bool is_called = false;
  };
  // A job that waits for a deeper one must leave threads for that, so each depth has its own.
  struct Level {
    std::deque<std::pair<uint64_t, Job>> queue;
    uint32_t threads = 0;
  };
  struct LaneState {
    std::map<uint64_t, Level> levels;
    uint32_t running = 0;
  };
  struct Place {
    LaneState* lane;
    std::map<uint64_t, Level>::iterator level;
  };

  bool AwaitOnce(const Condition& condition, Time deadline, bool drives);
  void Serve();
  void Run(Lock& lock, Place place);
  void Drive(Lock& lock, Thread& self, Time deadline);
  std::optional<Place> FindRunnable();
  void WakeWaiters();
  void Rebalance();
  void Interrupt();
  // Rings if that is due.
  void Unlock(Lock& lock);

  Transport& transport_;
  const uint32_t threads_each_;
  const Hooks hooks_;
  std::atomic<uint64_t> jobs_ = 0;
  std::atomic<uint64_t> jobs_ever_ = 0;

  std::mutex mutex_;
  std::array<LaneState, 3> lanes_;
  std::vector<std::thread> threads_;
  std::vector<Thread*> idle_;
  std::vector<Thread*> waiters_;
  std::vector<Thread*> sleepers_;  // They wait, but do not drive.
  Thread* driver_ = nullptr;
  std::thread::id driving_thread_;
  bool is_napping_ = false;
  bool must_ring_ = false;
  bool has_events_ = false;
  bool is_waking_ = false;  // A thread is on its way to look for work.
  bool is_stopping_ = false;
  int64_t attention_ = 0;
  Time due_ = kNever;
};

}  // namespace plait::rpc::detail
