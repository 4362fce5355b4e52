#include "core/engine/any_source.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <utility>

namespace plait::core {
namespace {

// After so many matches in a row by one transport, the other gets a first look.
constexpr int kLongestStreak = 16;

// No plugin sees the original task, so its scratch space is free to point to its copies.
void*& StateOf(const plait_task& original) { return *static_cast<void**>(original.scratch); }

}  // namespace

void FailForMemory(const plait_task& task) {
  Task& held = Task::Of(&task);
  held.owner->OnComplete(held,
                         {.status = PLAIT_ERROR_LIMIT, .peer = -1, .message = "out of memory"});
}

void AnySource::Post(const plait_task& receive) {
  Sweep();
  try {
    if (free_ == nullptr) free_ = &receives_.emplace_back();
  } catch (const std::bad_alloc&) {
    return FailForMemory(receive);
  }
  Receive& state = *std::exchange(free_, free_->next);
  state.table = this;
  state.original = &Task::Of(&receive);
  state.local.view = state.remote.view = receive;
  state.claimed = false;
  StateOf(receive) = &state;

  const bool starving = std::abs(streak_) >= kLongestStreak;
  const bool local_first = streak_ < kLongestStreak;
  if (starving) streak_ = 0;
  for (const bool local : {local_first, !local_first}) {
    if (state.original == nullptr || state.claimed) break;
    const OpenTransport& side = local ? local_ : remote_;
    (local ? state.with_local : state.with_remote) = true;
    side.Post(*(local ? state.local : state.remote).For(state));
    if (starving && local == local_first) side.plugin->progress(side.transport);
  }
}

void AnySource::Cancel(const plait_task& receive) {
  Receive& state = *static_cast<Receive*>(StateOf(receive));
  if (!state.claimed && state.WithdrawRemote()) {
    state.Finish({.status = PLAIT_ERROR_ABORTED, .peer = -1, .message = "cancelled"});
  }
}

bool AnySource::Claim(const plait_task& local_copy) {
  auto& state = *static_cast<Receive*>(Task::Of(&local_copy).owner);
  return state.claimed = state.WithdrawRemote();
}

void AnySource::Sweep() {
  while (finished_ != nullptr) {
    Receive& state = *std::exchange(finished_, finished_->next);
    if (state.with_local) local_.plugin->cancel(local_.transport, &state.local.view);
    state.next = std::exchange(free_, &state);
  }
}

bool AnySource::Receive::WithdrawRemote() {
  if (with_remote) {
    withdrawing = true;
    table->remote_.plugin->cancel(table->remote_.transport, &remote.view);
    withdrawing = false;
  }
  return original != nullptr && !with_remote;
}

void AnySource::Receive::OnComplete(Task& copy, const plait_outcome& outcome) {
  int& streak = table->streak_;
  const bool matched = outcome.status == PLAIT_OK;
  if (&copy == &local) {
    with_local = false;
    if (matched) streak = std::max(streak, 0) + 1;
    // Where the plugin has matched it, the outcome is the plugin's.
    if (WithdrawRemote()) Finish(outcome);
  } else {
    with_remote = false;
    if (matched) streak = std::min(streak, 0) - 1;
    if (matched || !withdrawing) Finish(outcome);
  }
}

void AnySource::Receive::Finish(const plait_outcome& outcome) {
  next = std::exchange(table->finished_, this);
  Task& task = *std::exchange(original, nullptr);
  task.owner->OnComplete(task, outcome);
}

}  // namespace plait::core
