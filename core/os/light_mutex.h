// A mutex whose uncontended path is one inline instruction each way, where std::mutex takes 55.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cassert>
#include <cstdint>
#include <mutex>

#include "plait/mutex.hpp"

namespace plait::core {

class PLAIT_THREAD_SAFETY(capability("mutex")) LightMutex {
 public:
  bool try_lock() PLAIT_THREAD_SAFETY(try_acquire_capability(true)) { return TakeIfFree(); }
  void lock() PLAIT_ACQUIRES() {
    if (TakeIfFree()) [[likely]] {
      return;
    }
    while (state_.exchange(kWanted, std::memory_order_acquire) != kFree) {
      Futex(FUTEX_WAIT_PRIVATE, kWanted);
    }
  }
  void unlock() PLAIT_RELEASES() {
    if (state_.exchange(kFree, std::memory_order_release) == kWanted) Futex(FUTEX_WAKE_PRIVATE, 1);
  }
  void AssertHeld() const PLAIT_THREAD_SAFETY(assert_capability()) { assert(state_ != kFree); }

 private:
  // NOLINTNEXTLINE(performance-enum-size): the kernel reads 32 bits.
  enum State : uint32_t { kFree, kHeld, kWanted };

  bool TakeIfFree() {
    State free = kFree;
    return state_.compare_exchange_strong(free, kHeld, std::memory_order_acquire);
  }
  [[gnu::cold, gnu::noinline]] void Futex(int operation, uint32_t value) {
    syscall(SYS_futex, &state_, operation, value, nullptr);
  }

  std::atomic<State> state_ = kFree;
};

class PLAIT_THREAD_SAFETY(scoped_lockable) LightLock : std::unique_lock<LightMutex> {
 public:
  explicit LightLock(LightMutex& mutex) PLAIT_ACQUIRES(mutex) : unique_lock(mutex) {}
  LightLock(LightMutex& mutex, std::adopt_lock_t tag) PLAIT_REQUIRES(mutex)
      : unique_lock(mutex, tag) {}
  ~LightLock() PLAIT_RELEASES() {}  // NOLINT(modernize-use-equals-default): it needs a body.
  void lock() PLAIT_ACQUIRES() { unique_lock::lock(); }
  void unlock() PLAIT_RELEASES() { unique_lock::unlock(); }
};

}  // namespace plait::core
