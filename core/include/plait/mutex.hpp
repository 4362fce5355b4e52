// Locks that clang's -Wthread-safety can check. For Plait's own sources, and not a public
// interface. See https://clang.llvm.org/docs/ThreadSafetyAnalysis.html.
#pragma once

#include <mutex>

#ifdef __clang__
#define PLAIT_THREAD_SAFETY(...) __attribute__((__VA_ARGS__))
#else
#define PLAIT_THREAD_SAFETY(...)
#endif

#define PLAIT_GUARDED_BY(mutex) PLAIT_THREAD_SAFETY(guarded_by(mutex))
#define PLAIT_REQUIRES(...) PLAIT_THREAD_SAFETY(requires_capability(__VA_ARGS__))
#define PLAIT_EXCLUDES(...) PLAIT_THREAD_SAFETY(locks_excluded(__VA_ARGS__))
#define PLAIT_ACQUIRES(...) PLAIT_THREAD_SAFETY(acquire_capability(__VA_ARGS__))
#define PLAIT_RELEASES(...) PLAIT_THREAD_SAFETY(release_capability(__VA_ARGS__))

namespace plait {

class PLAIT_THREAD_SAFETY(capability("mutex")) Mutex : public std::mutex {
 public:
  void lock() PLAIT_ACQUIRES() { std::mutex::lock(); }
  void unlock() PLAIT_RELEASES() { std::mutex::unlock(); }
  // For a lambda or a callback that runs under the lock, where the analysis cannot follow.
  void AssertHeld() const PLAIT_THREAD_SAFETY(assert_capability()) {}
};

// A std::unique_lock, so std::condition_variable takes it.
class PLAIT_THREAD_SAFETY(scoped_lockable) MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) PLAIT_ACQUIRES(mutex) : unique_lock(mutex) {}
  ~MutexLock() PLAIT_RELEASES() {}  // NOLINT(modernize-use-equals-default): it needs a body.
  void lock() PLAIT_ACQUIRES() { unique_lock::lock(); }
  void unlock() PLAIT_RELEASES() { unique_lock::unlock(); }
};

}  // namespace plait
