// A group's requests, and their one state machine. Not thread-safe.
#pragma once

#include <array>
#include <cassert>
#include <utility>

#include "core/request/deadlines.h"
#include "core/request/intrusive_list.h"
#include "core/request/request.h"

namespace plait::core {

constexpr bool CanMove(State from, State to) {
  using enum State;
  switch (from) {
    case kNew:
      return to == kQueued || to == kPosted || to == kOnDevice || to == kFailing;
    case kQueued:
      return to == kPosted || to == kRunning || to == kFailing;
    case kPosted:
    case kRunning:
    case kOnDevice:
      return to == kReturned || to == kFailing;
    case kReturned:  // Only the fast path's request goes back to kNew.
      return to == kFaulted || to == kFailing || to == kCallback || to == kComplete || to == kNew;
    case kFaulted:
      return to == kFailing;
    case kFailing:  // A task whose work was already done may still succeed.
      return to == kReturned || to == kCallback || to == kComplete;
    case kCallback:
      return to == kComplete;
    case kComplete:
      return false;
  }
  return false;
}

class Requests final : public TaskOwner {
 public:
  using Pending = IntrusiveList<Request, AmongPending>;
  using SameState = IntrusiveList<Request, AmongSameState>;

  explicit Requests(int rank) : rank_(rank) {}

  // After a move to kComplete, the request may be gone.
  void Move(Request& request, State to) {
    assert(CanMove(request.state, to));
    assert(to != State::kFailing || request.failure);
    assert((to != State::kCallback && to != State::kComplete) || !request.held);
    if (HasList(request.state)) SameState::Remove(request);
    if (HasList(to)) lists_[static_cast<size_t>(to)].PushBack(request);
    request.state = to;
    if (to != State::kComplete) return;
    const std::shared_ptr<Request> keep_alive = std::move(request.keep_alive);
    request.visible_state.store(PLAIT_COMPLETE, std::memory_order_release);
  }
  // The requests in a state, oldest first.
  template <State Wanted>
  const SameState& in() const {
    static_assert(HasList(Wanted));
    return lists_[static_cast<size_t>(Wanted)];
  }

  // Those that have no result yet, in the order of their calls.
  const Pending& pending() const { return pending_; }
  template <typename Visit>
  void ForEachPending(Visit visit) const {
    for (Request* each = pending_.front(); each != nullptr; each = pending_.After(*each)) {
      visit(*each);
    }
  }
  void AddPending(Request& request) {
    request.keep_alive = request.weak_from_this().lock();
    pending_.PushBack(request);
  }
  void RemovePending(Request& request) {
    deadlines.Remove(request);
    Pending::Remove(request);
  }

  void OnComplete(Task& task, const plait_outcome& outcome) override {
    auto& request = static_cast<Request&>(task);
    if (outcome.status != PLAIT_OK) [[unlikely]] {
      return OnFault(request, outcome);
    }
    if (request.view.kind == PLAIT_RECV) {
      request.result.source = outcome.peer;
      request.result.bytes = outcome.bytes;
    }
    Move(request, State::kReturned);
  }

  Deadlines deadlines;

 private:
  // The states from which the engine takes work.
  static constexpr bool HasList(State state) {
    return state == State::kQueued || state == State::kReturned || state == State::kFailing ||
           state == State::kCallback;
  }

  [[gnu::cold, gnu::noinline]] void OnFault(Request& request, const plait_outcome& outcome) {
    request.fault = Fault::FromOutcome(request.view, outcome, rank_);
    Move(request, State::kReturned);
  }

  const int rank_;
  Pending pending_;
  std::array<SameState, static_cast<size_t>(State::kComplete) + 1> lists_;
};

}  // namespace plait::core
