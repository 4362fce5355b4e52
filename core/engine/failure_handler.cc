#include "core/engine/failure_handler.h"

#include <algorithm>
#include <utility>

#include "core/abi/guard.h"
#include "core/engine/failure_policy.h"
#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

using Kind = Event::Kind;

// A staged receive from any source learns its peer before it ends.
int PeerOf(const Request& request) {
  const bool staged_from_any = request.device_op && request.view.peer == PLAIT_ANY_SOURCE;
  return staged_from_any ? request.device_op->executor.received.source : request.view.peer;
}

// The request's own DeviceOp or its check, if Staging runs either.
DeviceOp* InStaging(const Request& request) {
  DeviceOp* op = request.device_op.get();
  if (op != nullptr && op->check) op = op->check.get();
  return op != nullptr && op->runner == DeviceOp::Runner::kStaging ? op : nullptr;
}

Fault FaultOf(const Cause& cause) { return {cause.status, -1, CopyOf(cause).message}; }

}  // namespace

Cause CopyOf(const Cause& cause) {
  return {cause.status, TryFormat([&] { return cause.message; }), cause.report_after,
          cause.fail_after};
}

FailureHandler::FailureHandler(const GroupInfo& group, Membership& membership, Requests& requests,
                               Transports& transports, DeviceRequests& devices,
                               const Scheduler& scheduler, std::function<void(const Cause&)> dump)
    : group_(group),
      membership_(membership),
      requests_(requests),
      transports_(transports),
      devices_(devices),
      scheduler_(scheduler),
      dump_(std::move(dump)),
      peers_ended_(group.size),
      losses_reported_(group.size) {}

void FailureHandler::ApplyEarlierFailure(Request& request) {
  const auto peer_failure = peer_failures_.find(request.view.peer);
  if (request.fails_with_collectives()) {
    if (collective_failure_) MarkFailed(request, *collective_failure_);
  } else if (group_failure_) {
    MarkFailed(request, *group_failure_);
  } else if (peer_failure != peer_failures_.end()) {
    MarkFailed(request, peer_failure->second);
  }
}

void FailureHandler::Review(Request* first, bool new_events, bool data_arriving, Time now) {
  if (new_events) {
    healthy_ = false;
    first = requests_.pending().front();
  }
  if (first == requests_.pending().front()) review_at_ = kNever;
  if (Guard([&] { ApplyPolicy(first, new_events, data_arriving, now); }) != PLAIT_OK) {
    review_at_ = std::min(review_at_, now + kOutOfMemoryPause);
  }
}

void FailureHandler::ApplyPolicy(Request* first, bool new_events, bool data_arriving, Time now) {
  // Acting on a verdict announces it, which takes the lock that Read holds. So collect them first.
  std::vector<std::pair<Request*, Verdict>> verdicts;
  std::vector<Loss> losses;
  std::optional<Cause> group_cause;
  membership_.Read([&](const EventLog& log) {
    const Situation situation{log,
                              group_,
                              now,
                              data_arriving,
                              devices_.queues().whole().open(),
                              losses_reported_,
                              [this](int rank) { return transports_.LastFinished(rank); }};
    bool any_source = false;
    for (Request* each = first; each != nullptr; each = requests_.pending().After(*each)) {
      if (each->failure) continue;
      any_source |= each->view.peer == PLAIT_ANY_SOURCE;
      Verdict verdict = FindFailure(situation, *each);
      each->drain_deadline = verdict.drain_deadline;
      review_at_ = std::min(review_at_, verdict.ask_again);
      if (verdict.cause) verdicts.emplace_back(each, std::move(verdict));
    }
    if (any_source) losses = FindLosses(log, group_.rank);
    if (new_events && !collective_failure_) group_cause = log.GroupCause();
  });
  if (group_cause) dump_(*group_cause);
  for (const auto& [request, verdict] : verdicts) {
    if (verdict.lost_peer < 0 || request->form == Form::kOnDevice) {
      Fail(*request, *verdict.cause);
    } else if (TryCancel(*request)) {
      // A receive that cannot be cancelled has been matched, and depends only on that sender.
      request->lost_peer = verdict.lost_peer;
      MarkFailed(*request, *verdict.cause);
    }
  }
  // Otherwise a receive from any source could match what a lost rank began to send, and never end.
  for (const auto& [peer, cause] : losses) {
    if (now >= cause.fail_after) {
      FailPeer(peer, cause);
    } else {
      review_at_ = std::min(review_at_, cause.fail_after);
    }
  }
}

void FailureHandler::OnFault(Request& request, Time now) {
  const Fault& fault = *request.fault;
  if (const auto known = peer_failures_.find(fault.peer); known != peer_failures_.end() &&
                                                          request.view.peer == PLAIT_ANY_SOURCE &&
                                                          !request.fails_with_collectives()) {
    request.lost_peer = known->first;
    MarkFailed(request, known->second);
  } else if (const std::optional<Clock::duration> wait = TimeToFindCause(request)) {
    request.cause_deadline = Clock::now() + *wait;
    healthy_ = false;
    review_at_ = now;
  } else {
    const Cause cause{fault.status, fault.Copy().message};
    Fail(request, cause);
    // The peer would otherwise wait for a message that will never come.
    const int peer = PeerOf(request);
    if (!request.fails_with_collectives() && peer >= 0 && peer != group_.rank)
      FailPeer(peer, cause);
  }
}

void FailureHandler::ExpireDeadlines(Time now) {
  while (now >= requests_.deadlines.next()) {
    Request& request = requests_.deadlines.front();
    if (!request.failure) TimeOut(request);
    requests_.deadlines.Remove(request);
  }
}

void FailureHandler::TimeOut(Request& request) {
  const std::string message = Cat("rank ", group_.rank, " timed out after ", request.timeout_ms,
                                  " ms in ", Describe(request.call()));
  // A collective fails through the event, as on every other rank, once it is known who is missing.
  if (request.collective())
    return membership_.Announce(Kind::kTimedOut, PLAIT_ERROR_TIMEOUT, message);
  Fail(request, {PLAIT_ERROR_TIMEOUT, Cat(message, "; check that the other side posts a matching ",
                                          request.view.kind == PLAIT_SEND ? "receive" : "send")});
}

void FailureHandler::MarkFailed(Request& request, const Cause& cause) {
  if (request.failure) return;
  request.failure = CopyOf(cause);
  // A returned request may have succeeded. The engine finds out when it collects it.
  if (request.state != State::kReturned) requests_.Move(request, State::kFailing);
  if (DeviceOp* const op = InStaging(request)) op->executor.Fail(FaultOf(cause));
  // No abort reaches the loopback.
  if (transports_.IsToSelf(request.view)) TryCancel(request);
}

bool FailureHandler::TryCancel(Request& request) {
  if (request.held) return transports_.TryCancel(request.view);
  DeviceOp* const op = InStaging(request);
  if (op == nullptr) return true;
  // The peer knows nothing of a staged message until its first task is matched. A check can stop at
  // any point, since nothing on the device plugin outlasts its failure.
  Executor& executor = op->executor;
  const bool is_check = request.form == Form::kOnDevice;
  const bool to_self = transports_.IsToSelf(request.view);
  bool cancelled = false;
  if (is_check || to_self || executor.rounds_posted() == 1) {
    executor.ForEachHeld([&](const plait_task& task) { cancelled = transports_.TryCancel(task); });
  }
  if (is_check) return !executor.holds_tasks();
  return to_self || (cancelled && executor.fault());
}

void FailureHandler::Fail(Request& request, const Cause& cause) {
  if (request.failure) return;
  if (request.fails_with_collectives()) return FailCollectives(cause);
  // Without tags, skipping one message would pair the later ones wrongly.
  if (request.state == State::kQueued) return FailGroup(cause);
  const bool cancelled = TryCancel(request);
  MarkFailed(request, cause);
  if (!cancelled) FailPeer(PeerOf(request), cause);
}

// A negative peer is an unknown one.
void FailureHandler::FailPeer(int peer, const Cause& cause) {
  if (peer < 0 || !isolates_peers()) return FailGroup(cause);
  if (peers_ended_[peer] || peer_failures_.contains(peer)) return;
  if (membership_.Read([&](const EventLog& log) { return log.Gone(peer); }) &&
      transports_.EndPeer(peer)) {
    peers_ended_[peer] = true;
    return dump_(cause);
  }
  if (Guard([&] { peer_failures_.emplace(peer, cause); }) != PLAIT_OK) return FailGroup(cause);
  healthy_ = false;
  dump_(cause);
  Announce(Kind::kDisconnected, cause, peer);
  requests_.ForEachPending([&](Request& request) {
    if (!request.fails_with_collectives() && request.view.peer == peer) MarkFailed(request, cause);
  });
  transports_.FailPeer(peer);
}

void FailureHandler::FailCollectives(const Cause& cause) {
  if (!isolates_peers()) return FailGroup(cause);
  if (collective_failure_) return;
  collective_failure_ = CopyOf(cause);
  healthy_ = false;
  dump_(cause);
  Announce(Kind::kFailed, cause);
  devices_.Fail(FaultOf(cause));
  const bool aborted = transports_.AbortCollectives();
  requests_.ForEachPending([&](Request& request) {
    if (!request.fails_with_collectives()) return;
    MarkFailed(request, cause);
    // A check travels with the user's sends and receives, which the abort has spared.
    const bool stuck = InStaging(request) != nullptr && !TryCancel(request);
    if (stuck) FailPeer(PeerOf(request), cause);
    if (!aborted && request.held && !transports_.TryCancel(request.view)) FailGroup(cause);
  });
  if (aborted) return;
  scheduler_.executor().ForEachHeld([&](const plait_task& task) {
    if (!transports_.TryCancel(task)) FailPeer(IsPointToPoint(task.kind) ? task.peer : -1, cause);
  });
}

void FailureHandler::FailGroup(const Cause& cause) {
  if (group_failure_) return;
  group_failure_ = CopyOf(cause);
  if (!collective_failure_) {
    collective_failure_ = CopyOf(cause);
    dump_(cause);
  }
  healthy_ = false;
  Announce(Kind::kFailed, cause);
  Announce(Kind::kDisconnected, cause, -1);
  requests_.ForEachPending([&](Request& request) { MarkFailed(request, cause); });
  devices_.Fail(FaultOf(cause));
  transports_.Abort();
}

// If there is no memory for this, the other ranks learn of the failure at their deadlines.
void FailureHandler::Announce(Kind kind, const Cause& cause, int index) {
  Guard([&] { membership_.Announce(kind, cause.status, CopyOf(cause).message, index); });
}

}  // namespace plait::core
