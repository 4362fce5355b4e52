#include "core/engine/failure_policy.h"

#include <algorithm>
#include <utility>

#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

using Kind = Event::Kind;

// A rank that died after it finished this collective has left its whole part in shm. The others can
// finish too, however late they come, so that death alone is no cause.
std::optional<Cause> CauseForCollective(const Situation& situation, const Request& request) {
  const EventLog& log = situation.log;
  const auto sequence = static_cast<int64_t>(request.call().sequence);
  std::optional<Cause> cause = log.CollectiveCause(sequence);
  const auto harmless = [&](const Event& event) {
    return event.kind == Kind::kDead && situation.last_finished(event.rank) >= sequence;
  };
  if (!cause || request.form == Form::kOnDevice || std::ranges::none_of(log.events(), harmless)) {
    return cause;
  }
  EventLog rest(situation.group.size);
  for (const Event& event : log.events()) {
    if (!harmless(event)) rest.Add(event);
  }
  return rest.CollectiveCause(sequence) ? cause : std::nullopt;
}

// A receive from any source reports each loss once, and fails for good when no sender is left.
Verdict VerdictForAnySource(const Situation& situation) {
  const GroupInfo& group = situation.group;
  for (Loss& loss : FindLosses(situation.log, group.rank)) {
    if (!situation.losses_reported[loss.peer]) return {std::move(loss.cause), loss.peer};
  }
  std::optional<Cause> latest;
  for (int peer = 0; peer < group.size; ++peer) {
    if (peer == group.rank) continue;
    const std::optional<Cause> cause = situation.log.PointToPointCause(group.rank, peer);
    if (!cause) return {};
    if (!latest || cause->fail_after > latest->fail_after) latest = cause;
  }
  if (latest) latest->message += "; no other rank is left to send";
  return {latest};
}

// The first of these rules that applies names the cause, whether or not it is time to fail.
Verdict FindCause(const Situation& situation, const Request& request) {
  const EventLog& log = situation.log;
  const int self = situation.group.rank;
  const int peer = request.view.peer;
  const bool on_device = request.form == Form::kOnDevice;

  // A rank that the request needs is gone, or has failed.
  Verdict verdict;
  std::optional<Cause>& cause = verdict.cause;
  if (request.collective()) {
    cause = CauseForCollective(situation, request);
  } else if (peer == PLAIT_ANY_SOURCE) {
    verdict = VerdictForAnySource(situation);
  } else if (peer != self) {
    cause = log.PointToPointCause(self, peer);
  }
  // Something is known of the peer that the plugin blames.
  if (!cause && request.fault) cause = log.PointToPointCause(self, request.fault->peer);
  // Any failure in the group. Without peer isolation, that ends every send and receive. It also
  // explains a collective's fault: a peer that gives up on a later one cuts this one's connections.
  const bool isolated =
      (situation.group.capabilities & PLAIT_CAPABILITY_PEER_ISOLATION) != 0 && !on_device;
  if (!cause && (request.collective() ? request.fault.has_value() : !isolated)) {
    cause = log.GroupCause();
  }
  // A member has left before the device plugin was open. It may just have done its part, so wait.
  const bool in_pair = request.device_op && request.device_op->check;
  if (!cause && on_device && !in_pair && !situation.device_plugin_open) {
    cause = log.CollectiveCause(INT64_MAX);
    if (cause) cause->report_after = cause->fail_after += kLostPeerCauseTimeout;
  }
  // The plugin's own words.
  if (!cause && request.fault) {
    cause = {request.fault->status, request.fault->message, request.cause_deadline};
  }
  return verdict;
}

}  // namespace

Verdict FindFailure(const Situation& situation, const Request& request) {
  Verdict verdict = FindCause(situation, request);
  verdict.drain_deadline = request.drain_deadline;
  if (!verdict.cause) return verdict;

  const Cause& cause = *verdict.cause;
  const bool receives = request.view.kind == PLAIT_RECV;
  // This rank may have told another that it has nothing on the device, and launches no more.
  if (request.state == State::kNew && request.form == Form::kOnDevice &&
      situation.log.HasAbort(AbortScope::kOperations)) {
    return verdict;
  }
  const bool cannot_succeed = request.fault || (request.state == State::kNew && !receives);
  // What the peer had sent may be waiting for a receive, however late that was posted.
  const bool may_drain = receives && !cannot_succeed;
  Time due = cannot_succeed ? cause.report_after : cause.fail_after;
  if (may_drain) due = std::max(due, request.posted + (cause.fail_after - cause.report_after));
  if (situation.now >= due) {
    // Counted from now, since this rank may itself have been held up.
    verdict.drain_deadline = std::min(verdict.drain_deadline, situation.now + kDrainTimeout);
    const bool draining =
        may_drain && situation.data_arriving && situation.now < verdict.drain_deadline;
    if (!draining) return verdict;
  }
  return {.ask_again = due, .drain_deadline = verdict.drain_deadline};
}

std::vector<Loss> FindLosses(const EventLog& log, int rank) {
  std::vector<Loss> losses;
  for (const Event& event : log.events()) {
    const bool disconnected =
        event.kind == Kind::kDisconnected && (event.index == -1 || event.index == rank);
    if (event.rank == rank || !(disconnected || log.IsLoss(event))) continue;
    if (auto cause = log.PointToPointCause(rank, event.rank)) {
      losses.push_back({event.rank, *std::move(cause)});
    }
  }
  return losses;
}

std::optional<Cause> FindStallCause(const EventLog& log, const Stall& stall, Time now) {
  if (now - stall.since < kWatchdogTick) return std::nullopt;
  if (std::optional<Cause> cause = log.GroupCause()) {
    return now >= cause->fail_after ? cause : std::nullopt;
  }
  std::optional<Cause> left = log.CollectiveCause(INT64_MAX);
  if (left && now - std::max(left->fail_after, stall.since) >= kStallLeaveGrace) return left;
  if (now < After(stall.since, stall.timeout_ms)) return std::nullopt;
  return Cause{PLAIT_ERROR_TIMEOUT, Cat("rank ", stall.rank, " timed out after ", stall.timeout_ms,
                                        " ms in ", stall.what)};
}

std::optional<Clock::duration> TimeToFindCause(const Request& request) {
  if (request.fault->status == PLAIT_ERROR_PEER_LOST) return kLostPeerCauseTimeout;
  // A device's library may report a lost peer as its own failure. If the failure really is its own,
  // the peers will see a lost peer, and must hear the cause from this rank before they stop
  // waiting.
  if (request.fault->status == PLAIT_ERROR_SYSTEM && request.form == Form::kOnDevice) {
    return kLostPeerCauseTimeout / 2;
  }
  return std::nullopt;
}

}  // namespace plait::core
