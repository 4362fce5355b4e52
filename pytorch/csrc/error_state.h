// A group's first failure, for get_error, and the abort hooks that it runs. Thread-safe.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>

#include "plait/mutex.hpp"
#include "plait/plait.hpp"

namespace plait::pytorch {

// Copying or destroying a Python function takes the GIL, so neither is done under the lock.
class AbortHooks {
 public:
  void Register(int64_t id, std::function<void()> hook);
  void Unregister(int64_t id);
  void Clear();
  // Runs them by their ids, on a new thread. The result is not valid if there are none.
  std::shared_future<void> Start();
  bool empty() const;

 private:
  using Hooks = std::map<int64_t, std::shared_ptr<const std::function<void()>>>;

  mutable Mutex mutex_;
  Hooks hooks_ PLAIT_GUARDED_BY(mutex_);
};

// A backend has a new one for each group that it adopts, so an old group's failure does not count.
class ErrorState {
 public:
  ErrorState(std::shared_ptr<AbortHooks> hooks, bool reconfigurable)
      : hooks_(std::move(hooks)), reconfigurable_(reconfigurable) {}

  // For each failure of the group, before the program is told. Returns once the hooks have run.
  void OnFailure(const Error& failure) { RunHooksOnce(failure); }
  // The program's own abort runs the hooks, but is no failure.
  void OnAbort() { RunHooksOnce(std::nullopt); }
  // The program is leaving the group, so whatever fails from now on runs no hook. Returns whether
  // the group had failed or been aborted.
  bool OnLeave();

  std::optional<Error> failure() const;
  // With the advice that suits this kind of group.
  std::string Describe(const Error& failure) const;

 private:
  void RunHooksOnce(const std::optional<Error>& failure);

  const std::shared_ptr<AbortHooks> hooks_;
  const bool reconfigurable_;
  mutable Mutex mutex_;
  bool has_ended_ PLAIT_GUARDED_BY(mutex_) = false;
  std::optional<Error> failure_ PLAIT_GUARDED_BY(mutex_);
  std::shared_future<void> hooks_done_ PLAIT_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point hooks_deadline_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::pytorch
