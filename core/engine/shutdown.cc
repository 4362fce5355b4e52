// The three ways in which a group ends: an abort, its destruction, and the exit of the process.
#include <sched.h>
#include <unistd.h>

#include <utility>
#include <vector>

#include "core/abi/guard.h"
#include "core/engine/engine.h"
#include "core/os/backoff.h"
#include "core/os/process.h"
#include "core/progress/background.h"
#include "core/text/text.h"

namespace plait::core {

bool Engine::TryLockAWhile() {
  for (const Time deadline = Clock::now() + kStuckLockTimeout; !mutex_.try_lock(); sched_yield()) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

// The analysis is off because this alone reaches the plugins without the group's lock. It calls
// only their abort, which is thread-safe.
void Engine::AbortPlugins(const Cause& cause) PLAIT_THREAD_SAFETY(no_thread_safety_analysis) {
  devices_.failure_callback().Cancel();
  if (devices_.abort_barrier().armed()) {
    AbortScope scope =
        devices_.failure_callback().has_graphs ? AbortScope::kReplays : AbortScope::kOperations;
    if (scope == AbortScope::kReplays && TryLockAWhile()) {
      const LightLock lock(mutex_, std::adopt_lock);
      scope = devices_.ScopeOfAbort();
    }
    devices_.abort_barrier().Pass(cause.status, cause.message, scope);
  }
  const MutexLock lock(abort_mutex_);
  if (!abort_cause_) abort_cause_ = cause;
  transports_.Abort();
  devices_.queues().Abort();
}

void Engine::Abort(const Cause& cause) {
  AbortPlugins(cause);
  LightLock lock(mutex_);
  if (phase_ == Phase::kExited) return;
  failures_.FailGroup(cause);
  lock.unlock();
  sleepers.Wake();
  Advance(Clock::now());
}

void Engine::Close() {
  const Cause cause{PLAIT_ERROR_ABORTED,
                    Cat("rank ", group_.rank, " destroyed the group with operations pending")};
  // Their destructors join threads, so they must outlive the lock.
  std::vector<std::unique_ptr<Opening>> openings;
  LightLock lock(mutex_);
  devices_.failure_callback().Cancel();
  watchdog_.Stop();
  if (phase_ == Phase::kExited) return membership_->Listen(nullptr);
  requests_.ForEachPending([&](Request& request) {
    mutex_.AssertHeld();
    failures_.Fail(request, cause);
  });
  phase_ = Phase::kClosing;
  const bool in_callback = callback_thread_ == std::this_thread::get_id();
  const Time deadline = Clock::now() + kCloseTimeout;
  // A callback on another thread is the application's own code, and may take as long as it likes.
  for (Backoff backoff(kNever); incomplete_ != 0 && !in_callback &&
                                (requests_.pending().empty() || Clock::now() < deadline);) {
    lock.unlock();
    if (!Advance(Clock::now()) && incomplete_ != 0) backoff.Pause();
    lock.lock();
  }
  membership_->Listen(nullptr);
  device_requested_ = false;
  if (incomplete_ == 0) return Release();

  membership_->Leave("left the group");
  openings = devices_.queues().TakeOpenings();
  if (devices_.queues().busy() && !in_callback) {
    // The stream is busy with the caller's own work. The background thread keeps the engine,
    // and Advance releases the rest once the last request has ended.
    phase_ = Phase::kDraining;
    Background::Notify(*this, true);
    return Warn(Cat(ErrorPrefix(),
                    "it was destroyed with operations on a busy stream; wait for them before "
                    "reusing their buffers"));
  }
  phase_ = Phase::kClosed;
  membership_.reset();
  // The plugin may still use the tasks.
  [[maybe_unused]] const auto* never_freed = new std::shared_ptr(shared_from_this());
  lock.unlock();
  sleepers.Wake();
  Background::DropClosed();
  Warn(Cat(ErrorPrefix(), "the backend ", backend_.name(),
           " ignored an abort, or a callback destroyed its own group; the buffers of the pending ",
           "operations must not be reused"));
}

// Nothing is pending. Closing a plugin may take a while, so it is done without the lock, which is
// safe since no call touches a closed engine's plugins.
void Engine::Release() {
  phase_ = Phase::kClosed;
  std::shared_ptr<Membership> membership = std::move(membership_);
  Transports transports = std::exchange(transports_, {});
  DeviceQueues& device_queues = devices_.queues();
  mutex_.unlock();
  sleepers.Wake();
  Guard(Background::DropClosed);
  // Closing delivers the last sends. After the goodbye, their receivers would wait only briefly.
  transports.Close();
  Guard([&] { membership->Leave("left the group"); });
  device_queues.Close();
  membership.reset();
  mutex_.lock();
}

// Only closing a transport delivers the sends that its plugin has completed but still buffers, so
// the core does that for an application that exits with a group open. Pending requests stay so: an
// error would set other threads and callbacks running during the exit. Nothing is polled either,
// since the buffers may be gone.
void Engine::CloseAtExit() {
  if (!TryLockAWhile()) return;
  const LightLock lock(mutex_, std::adopt_lock);
  if (phase_ != Phase::kOpen || !transports_.closes_at_exit()) return;
  phase_ = Phase::kExited;
  exiting_thread_ = std::this_thread::get_id();

  Transports::Load busy{};
  requests_.ForEachPending([&](Request& request) {
    mutex_.AssertHeld();
    if (request.collective()) {
      busy.collective |= request.held && !transports_.TryCancel(request.view);
    } else if (!transports_.StaysLocal(request.view)) {
      busy.p2p |= !failures_.TryCancel(request);
    }
  });
  scheduler_.executor().ForEachHeld([&](const plait_task& task) {
    mutex_.AssertHeld();
    busy.collective |= !transports_.StaysLocal(task) && !transports_.TryCancel(task);
  });
  const MutexLock abort_lock(abort_mutex_);
  transports_.CloseAtExit(busy);
}

void Engine::RefuseWhileClosing() {
  const bool exiting = phase_ == Phase::kExited;
  if (exiting && exiting_thread_ != std::this_thread::get_id()) {
    // An error could make this thread end the process with another status.
    mutex_.unlock();
    for (;;) pause();
  }
  Fail(PLAIT_ERROR_ABORTED, exiting ? "the process is exiting" : "the group is being destroyed");
}

}  // namespace plait::core
