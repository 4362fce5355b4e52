// A process that exits with a group open. Only closing a transport delivers the sends that its
// plugin has completed but still buffers, so the core closes it for the application.
#include <sched.h>
#include <unistd.h>

#include "core/abi/guard.h"
#include "core/engine/background.h"
#include "core/engine/engine.h"

namespace plait::core {
namespace {

// The exiting thread may itself hold the lock, if it exits from a signal handler.
constexpr auto kLockPatience = 200ms;

// After the application's exit handlers, which may use its groups, and before the goodbyes of
// membership/membership.cc. All ranks go in the order of creation, since a close may need the
// peer's.
[[gnu::destructor]] void CloseAllAtExit() {
  Guard([] {
    for (const auto& engine : Background::LiveEngines()) engine->CloseAtExit();
  });
}

}  // namespace

// Pending requests stay so: an error would set other threads and callbacks running during the exit.
// Nothing is polled either, since their buffers may be gone.
void Engine::CloseAtExit() {
  Lock lock(mutex_, std::defer_lock);
  for (const Time give_up = Clock::now() + kLockPatience; !lock.try_lock(); sched_yield()) {
    if (Clock::now() >= give_up) return;
  }
  if (closing_ || !transports_.closes_at_exit()) return;
  closed_ = closing_ = true;
  exiting_thread_ = std::this_thread::get_id();

  Transports::Load busy{};
  for (Request* request = first_pending_; request != nullptr; request = request->next) {
    if (request->collective()) {
      busy.collective |= request->stage == Request::Stage::kWithPlugin && !Cancel(request->view);
    } else if (!transports_.StaysLocal(request->view)) {
      const bool in_lane = request->form == Form::kOnDevice && !request->confirming;
      busy.transfers |= !in_lane && !CallOff(*request);
    }
  }
  context_.ForEachHeld([&](const plait_task& task) {
    busy.collective |= !transports_.StaysLocal(task) && !Cancel(task);
  });
  const std::lock_guard abort_lock(abort_mutex_);
  transports_.CloseAtExit(busy);
}

void Engine::RefuseWhileClosing() {
  if (exited() && exiting_thread_ != std::this_thread::get_id()) {
    // An error could make this thread end the process with another status.
    mutex_.unlock();
    for (;;) pause();
  }
  Fail(PLAIT_ERROR_ABORTED, exited() ? "the process is exiting" : "the group is being destroyed");
}

}  // namespace plait::core
