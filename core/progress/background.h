// The process's one thread that advances the operations that nobody waits for.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "core/progress/source.h"
#include "plait/mutex.hpp"

namespace plait::core {

class Background {
 public:
  using Sources = std::vector<std::shared_ptr<ProgressSource>>;

  // Starts the thread, or throws. For a call whose work might otherwise never advance.
  static void Require();
  // For every new source. It reserves room, so that Notify never has to allocate.
  static void Register(ProgressSource& source, bool needs_idle_progress);
  // Says that the source has work. Unless it is `urgent`, the thread may take a tick to notice,
  // which spares a busy program a system call on every post.
  static void Notify(ProgressSource& source, bool urgent);
  // For a wait that has timed out. Unlike Notify, this does not make the thread tick, which it
  // would then do all through a long wait in slices.
  static void HandOver(ProgressSource& source);
  // Whether the process's exit has begun, after which a plugin may no longer be called.
  static bool exiting();
  // In the order of creation.
  static Sources AllSources();
  // Lets go of the sources that have closed, without waiting for the thread's next tick.
  static void DropClosed();
  // Does the background thread's work on the calling thread, for every source but `own`. Returns
  // whether anything happened.
  static bool AdvanceOthers(const ProgressSource& own, Time now);

 private:
  void Activate(ProgressSource& source);
  void Start() PLAIT_REQUIRES(mutex_);
  // The active sources that no thread waits on. Also deactivates those that have no work.
  Sources WithoutWaiters();
  void Serve();
  void Sleep(const Sources& sources, bool ticking);
  static void StopAtExit();

  Mutex mutex_;
  std::vector<std::weak_ptr<ProgressSource>> all_ PLAIT_GUARDED_BY(mutex_);
  Sources active_ PLAIT_GUARDED_BY(mutex_);
  Sources with_idle_progress_ PLAIT_GUARDED_BY(mutex_);
  std::thread thread_ PLAIT_GUARDED_BY(mutex_);
  std::optional<Doorbell> bell_;  // Made under the lock, before the thread starts.
  std::atomic<size_t> active_count_ = 0;
  std::atomic<bool> started_ = false;
  std::atomic<bool> notified_ = false;
  std::atomic<bool> parked_ = false;  // The thread sleeps with no tick.
  std::atomic<bool> stopping_ = false;
};

}  // namespace plait::core
