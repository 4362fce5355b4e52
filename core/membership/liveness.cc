#include "core/membership/liveness.h"

#include <algorithm>

namespace plait::core {
namespace {

// The kernel closes a process's sockets one after another.
constexpr auto kExitSpread = 500ms;
// If dials get no reply at all, how long one may still contradict the sentinels.
constexpr auto kContradictionPatience = 20ms;
// While a sentinel stands, the process is either alive or about to be proven dead.
constexpr auto kRejectionPatience = 1s;
// Calls with no deadline, such as RPC's shutdown, must not wait forever for a host that is silent.
// With the minute in which a connection times out, this is the default deadline.
constexpr auto kSilencePatience = 9min;
// A proxy accepts a connection before it finds that the peer is gone.
constexpr int kMostBrokenRedials = 6;

}  // namespace

void Liveness::OnAnswer() {
  unlinked_since_ = rejected_since_ = std::nullopt;
  failed_dials_ = broken_dials_ = 0;
}

void Liveness::OnLinkEnd(Ending ending, LinkFacts link, Time now) {
  const auto [answered, own_user, own_host] = link;
  if (!unlinked_since_) unlinked_since_ = now;
  const bool closed = ending == Ending::kClosed || ending == Ending::kReset;
  if (answered) {
    if (own_user && closed) fate_ = Fate::kDead;
    return;
  }
  ++failed_dials_;
  broken_dials_ = closed ? broken_dials_ + 1 : 0;
  // A listener lasts as long as its process has any group.
  const bool not_there = ending == Ending::kRefused || ending == Ending::kStranger;
  if (not_there && own_host) fate_ = Fate::kDead;
  const bool rejected = !IsBreak(ending) || (broken_dials_ >= kMostBrokenRedials && !own_user);
  if (rejected && !rejected_since_) rejected_since_ = now;
}

void Liveness::OnSentinelUp(Sentinel sentinel) {
  sentinels_[static_cast<size_t>(sentinel)] = {.up = true};
}

void Liveness::OnSentinelEnd(Sentinel sentinel, Ending ending, Time now) {
  SentinelState& state = sentinels_[static_cast<size_t>(sentinel)];
  state = {};
  if (ending == (sentinel == Sentinel::kCloses ? Ending::kClosed : Ending::kReset)) {
    state.ended_as_at_exit = now;
  }
}

std::optional<Time> Liveness::ExitTime() const {
  const std::optional<Time> closed = sentinels_[0].ended_as_at_exit;
  const std::optional<Time> reset = sentinels_[1].ended_as_at_exit;
  if (!closed || !reset || std::chrono::abs(*closed - *reset) > kExitSpread) return std::nullopt;
  return std::max(*closed, *reset);
}

// Not while a connection stands, which may still hold the peer's goodbye.
Time Liveness::DeadAt() const {
  const std::optional<Time> exit = ExitTime();
  if (!exit || !unlinked_since_) return kNever;
  return rejected_since_ ? *exit : std::max(*exit, *unlinked_since_) + kContradictionPatience;
}

Time Liveness::UnreachableAt() const {
  if (!rejected_since_) return unlinked_since_ ? *unlinked_since_ + kSilencePatience : kNever;
  return *rejected_since_ + (sentinels_[0].up || sentinels_[1].up ? kRejectionPatience : 0s);
}

Fate Liveness::Decide(Time now, bool dial_accepted) {
  if (now >= DeadAt() && !dial_accepted) fate_ = Fate::kDead;
  // A stopped process is silent too, but its kernel accepts a dial.
  if (now >= UnreachableAt() && (rejected_since_ || !dial_accepted))
    fate_ = std::max(fate_, Fate::kUnreachable);
  return fate_;
}

Time Liveness::next_decision(Time now) const {
  Time next = kNever;
  for (const Time time : {DeadAt(), UnreachableAt()}) {
    if (time > now) next = std::min(next, time);
  }
  return next;
}

Clock::duration Liveness::redial_pause() const {
  return failed_dials_ == 0 ? 0ms : std::min(1ms * (1 << std::min(failed_dials_ - 1, 7)), 100ms);
}

}  // namespace plait::core
