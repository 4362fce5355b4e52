// The application's callback for a failure of the group's device plugin. Thread-safe.
#pragma once

#include <atomic>
#include <string>
#include <utility>

#include "core/executor/fault.h"
#include "plait/mutex.hpp"

namespace plait::core {

class FailureCallback {
 public:
  // `prefix` begins its message.
  void Set(plait_device_failure_callback callback, void* context, std::string prefix) {
    const MutexLock lock(mutex_);
    callback_ = callback;
    context_ = context;
    prefix_ = std::move(prefix);
  }
  // For a failure that the application has asked for.
  void Cancel() {
    const MutexLock lock(mutex_);
    over_ = true;
  }
  // Only the first call counts. The others wait for it, since their callers go on to abort.
  void Run(plait_status status, const std::string& message) {
    const MutexLock lock(mutex_);
    if (std::exchange(over_, true) || callback_ == nullptr) return;
    callback_(context_, status, Join(prefix_, message).c_str(), has_graphs ? 1 : 0);
  }

  std::atomic<bool> has_graphs = false;

 private:
  static std::string Join(const std::string& prefix, const std::string& message) {
    return TryFormat([&] { return prefix + message; });
  }

  Mutex mutex_;
  plait_device_failure_callback callback_ PLAIT_GUARDED_BY(mutex_) = nullptr;
  void* context_ PLAIT_GUARDED_BY(mutex_) = nullptr;
  std::string prefix_ PLAIT_GUARDED_BY(mutex_);
  bool over_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::core
