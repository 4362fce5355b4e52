#include "core/transport/any_source.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <utility>

#include "core/settings/settings.h"

namespace plait::core {
namespace {

// No plugin sees the original task, so its scratch space is free to point to its copies.
void*& StateOf(const plait_task& original) { return *static_cast<void**>(original.scratch); }

}  // namespace

void AnySource::Post(const plait_task& receive) {
  Sweep();
  try {
    if (free_ == nullptr) free_ = &receives_.emplace_back();
  } catch (const std::bad_alloc&) {
    return Task::Of(&receive).FailForMemory();
  }
  Receive& state = *std::exchange(free_, free_->next);
  state.table = this;
  state.original = &Task::Of(&receive);
  state.local.view = state.remote.view = receive;
  state.claimed = false;
  StateOf(receive) = &state;

  const bool starving = std::abs(streak_) >= kMaxAnySourceStreak;
  const bool local_first = streak_ < kMaxAnySourceStreak;
  if (starving) streak_ = 0;
  for (const bool local : {local_first, !local_first}) {
    if (state.original == nullptr || state.claimed) break;
    const OpenTransport& side = local ? local_ : remote_;
    side.Post((local ? state.local : state.remote).PrepareToPost(state));
    if (starving && local == local_first) side.Progress();
  }
}

void AnySource::Cancel(const plait_task& receive) {
  Receive& state = *static_cast<Receive*>(StateOf(receive));
  if (!state.claimed && state.CancelRemote()) {
    state.Finish({.status = PLAIT_ERROR_ABORTED, .peer = -1, .message = "cancelled"});
  }
}

bool AnySource::Claim(const plait_task& local_copy) {
  auto& state = *static_cast<Receive*>(Task::Of(&local_copy).owner);
  return state.claimed = state.CancelRemote();
}

void AnySource::Sweep() {
  while (finished_ != nullptr) {
    Receive& state = *std::exchange(finished_, finished_->next);
    if (state.local.held) local_.Cancel(state.local.view);
    state.next = std::exchange(free_, &state);
  }
}

bool AnySource::Receive::CancelRemote() {
  if (remote.held) {
    cancelling = true;
    table->remote_.Cancel(remote.view);
    cancelling = false;
  }
  return original != nullptr && !remote.held;
}

void AnySource::Receive::OnComplete(Task& copy, const plait_outcome& outcome) {
  int& streak = table->streak_;
  const bool matched = outcome.status == PLAIT_OK;
  if (&copy == &local) {
    if (matched) streak = std::max(streak, 0) + 1;
    // Where the plugin has matched it, the outcome is the plugin's.
    if (CancelRemote()) Finish(outcome);
  } else {
    if (matched) streak = std::min(streak, 0) - 1;
    if (matched || !cancelling) Finish(outcome);
  }
}

void AnySource::Receive::Finish(const plait_outcome& outcome) {
  next = std::exchange(table->finished_, this);
  std::exchange(original, nullptr)->Complete(outcome);
}

}  // namespace plait::core
