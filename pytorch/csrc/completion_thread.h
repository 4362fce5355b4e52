// A group's thread, which completes the operations that no caller may ever wait for: those with a
// future, and those whose Work was dropped. Plait's callbacks cannot, since a future's callbacks
// may block. Thread-safe.
#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <vector>

#include "plait/mutex.hpp"
#include "pytorch/csrc/operation.h"

namespace plait::pytorch {

class CompletionThread : public std::enable_shared_from_this<CompletionThread> {
 public:
  // Keeps the operation until it is finished.
  void Watch(std::shared_ptr<Operation> operation);
  void StopWhenIdle();
  // Whether the caller is any group's completion thread, and so inside a future's callback.
  static bool IsCurrentThread();
  // For Python's exit, after which no thread may take the GIL. Pending operations are leaked.
  static void StopAll();

 private:
  void Run();
  void PollOnce(const std::vector<std::shared_ptr<Operation>>& operations);

  Mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Operation>> watched_ PLAIT_GUARDED_BY(mutex_);
  bool running_ PLAIT_GUARDED_BY(mutex_) = false;
  bool stops_when_idle_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::pytorch
