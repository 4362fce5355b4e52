#include "core/membership/liveness.h"

#include <algorithm>

#include "core/settings/settings.h"

namespace plait::core {

void Liveness::OnAnswer() {
  disconnected_since_ = rejected_since_ = std::nullopt;
  failed_dials_ = broken_dials_ = 0;
}

void Liveness::OnLinkEnd(CloseReason reason, LinkFacts link, Time now) {
  const auto [answered, unix_socket, own_host] = link;
  if (!disconnected_since_) disconnected_since_ = now;
  const bool closed = reason == CloseReason::kClosed || reason == CloseReason::kReset;
  if (answered) {
    if (unix_socket && closed) state_ = PeerState::kDead;
    return;
  }
  ++failed_dials_;
  broken_dials_ = closed ? broken_dials_ + 1 : 0;
  // A listener lasts as long as its process has any group.
  const bool not_there = reason == CloseReason::kRefused || reason == CloseReason::kStranger;
  if (not_there && own_host) state_ = PeerState::kDead;
  const bool rejected =
      !IsTransient(reason) || (broken_dials_ >= kMaxBrokenRedials && !unix_socket);
  if (rejected && !rejected_since_) rejected_since_ = now;
}

void Liveness::OnSentinelUp(Sentinel sentinel) {
  sentinels_[static_cast<size_t>(sentinel)] = {.up = true};
}

void Liveness::OnSentinelEnd(Sentinel sentinel, CloseReason reason, Time now) {
  SentinelState& state = sentinels_[static_cast<size_t>(sentinel)];
  state = {};
  if (reason == (sentinel == Sentinel::kCloses ? CloseReason::kClosed : CloseReason::kReset)) {
    state.ended_as_at_exit = now;
  }
}

std::optional<Time> Liveness::ExitTime() const {
  const std::optional<Time> closed = sentinels_[0].ended_as_at_exit;
  const std::optional<Time> reset = sentinels_[1].ended_as_at_exit;
  if (!closed || !reset || std::chrono::abs(*closed - *reset) > kMaxSentinelEndGap)
    return std::nullopt;
  return std::max(*closed, *reset);
}

// Never while a connection stands, since that may still hold the peer's goodbye.
Time Liveness::DeadAt() const {
  const std::optional<Time> exit = ExitTime();
  if (!exit || !disconnected_since_) return kNever;
  return rejected_since_ ? *exit : std::max(*exit, *disconnected_since_) + kExitDisproofWait;
}

Time Liveness::UnreachableAt() const {
  if (!rejected_since_)
    return disconnected_since_ ? *disconnected_since_ + kSilentPeerTimeout : kNever;
  return *rejected_since_ + (sentinels_[0].up || sentinels_[1].up ? kRejectedDialTimeout : 0s);
}

PeerState Liveness::Decide(Time now, bool dial_accepted) {
  if (now >= DeadAt() && !dial_accepted) state_ = PeerState::kDead;
  // A stopped process is silent too, but its kernel accepts a dial.
  if (now >= UnreachableAt() && (rejected_since_ || !dial_accepted))
    state_ = std::max(state_, PeerState::kUnreachable);
  return state_;
}

Time Liveness::next_decision(Time now) const {
  Time next = kNever;
  for (const Time time : {DeadAt(), UnreachableAt()}) {
    if (time > now) next = std::min(next, time);
  }
  return next;
}

Clock::duration Liveness::redial_pause() const {
  return failed_dials_ == 0
             ? 0ms
             : std::min(kMinRedialPause * (1 << std::min(failed_dials_ - 1, 7)), kMaxRedialPause);
}

}  // namespace plait::core
