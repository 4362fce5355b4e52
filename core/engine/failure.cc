// How a request ends badly. It is doomed, with a cause; the plugin is made to let go of its
// buffers, by the narrowest means that it offers; and only then is it finished.
#include <utility>

#include "core/abi/guard.h"
#include "core/engine/background.h"
#include "core/engine/engine.h"
#include "core/os/backoff.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

using Kind = Event::Kind;
using Stage = Request::Stage;

// How long the control mesh has to explain why a plugin lost a peer.
constexpr auto kExplanationPatience = 500ms;
// How long a receive may go on collecting what a lost peer had already sent.
constexpr auto kDrainPatience = 100ms;
// How soon a review that ran out of memory is tried again.
constexpr auto kMemoryPause = 1ms;
// How long destroying a group waits for an aborted plugin.
constexpr auto kClosePatience = 5s;

// A staged receive from any source learns its peer before it ends.
int PeerOf(const Request& request) {
  const bool staged_from_any = request.work && request.view.peer == PLAIT_ANY_SOURCE;
  return staged_from_any ? request.work->received.source : request.view.peer;
}

// These two cannot fail.
Cause CopyOf(const Cause& cause) {
  return {cause.status, TryFormat([&] { return cause.message; }), cause.report_after,
          cause.fail_after};
}

Fault FaultOf(const Cause& cause) { return {cause.status, -1, CopyOf(cause).message}; }

}  // namespace

void Engine::OnNews(Kind kind) {
  (kind == Kind::kOpenDeviceRequest ? summoned_ : news_) = true;
  sleepers_.Wake();
  // So that a rank which is stuck elsewhere, the likely culprit, leaves a dump too.
  if (trace_directory_ || kind == Kind::kOpenDeviceRequest) Background::Attend(*this, true);
}

const Cause* Engine::StandingFailure(const Request& request) const {
  if (request.fails_with_collectives())
    return collective_failure_ ? &*collective_failure_ : nullptr;
  if (group_failure_) return &*group_failure_;
  const auto failure = peer_failures_.find(request.view.peer);
  return failure != peer_failures_.end() ? &failure->second : nullptr;
}

void Engine::OnFault(Request& request) {
  if (request.doom) return;
  std::optional<Cause> aborted;
  {
    const std::lock_guard lock(abort_mutex_);
    if (abort_cause_) aborted = CopyOf(*abort_cause_);
  }
  if (aborted) return FailEverything(*aborted);
  if (const auto known = peer_failures_.find(request.fault->peer);
      known != peer_failures_.end() && request.view.peer == PLAIT_ANY_SOURCE &&
      !request.fails_with_collectives()) {
    request.lost_peer = known->first;
    Doom(request, known->second);
  } else if (const plait_status status = request.fault->status;
             status == PLAIT_ERROR_PEER_LOST ||
             (status == PLAIT_ERROR_SYSTEM && request.form == Form::kOnDevice)) {
    // A device's library may not know a lost peer from its own failure. If it is its own, the
    // peers that it releases must hear that before they give up waiting.
    request.explain_by =
        Clock::now() + kExplanationPatience / (status == PLAIT_ERROR_SYSTEM ? 2 : 1);
    troubled_ = true;
    review_at_ = now_;
  } else {
    const Cause cause{request.fault->status, request.fault->Copy().message};
    Condemn(request, cause);
    // The peer would otherwise wait for a transfer that will never happen.
    if (const int peer = PeerOf(request);
        !request.fails_with_collectives() && peer >= 0 && peer != group_.rank) {
      FailPeer(peer, cause);
    }
  }
}

void Engine::FailToStart(Request& request) {
  const Error error = CurrentError();
  Condemn(request, {error.status(),
                    TryFormat([&] { return Cat("on rank ", group_.rank, ", ", error.what()); })});
}

// Looks at `first` and the requests after it. `moving` says that data may still be arriving.
void Engine::Review(Request* first, bool moving) {
  const bool news = news_.exchange(false);
  troubled_ |= news;
  if (news) first = first_pending_;
  if (first == first_pending_) review_at_ = kNever;
  now_ = Clock::now();
  if (Guard([&] { FailWhatIsLost(first, moving, news); }) != PLAIT_OK) {
    review_at_ = std::min(review_at_, now_ + kMemoryPause);
  }
}

void Engine::FailWhatIsLost(Request* first, bool moving, bool news) {
  std::vector<std::pair<Request*, Verdict>> verdicts;
  std::vector<Verdict> losses;
  std::optional<Cause> trouble;
  membership_->Read([&](const EventLog& log) {
    if (news && trace_directory_) trouble = log.GroupCause();
    bool any_source = false;
    for (Request* request = first; request != nullptr; request = request->next) {
      if (request->doom) continue;
      any_source |= request->view.peer == PLAIT_ANY_SOURCE;
      if (auto verdict = Judge(log, *request, moving)) verdicts.emplace_back(request, *verdict);
    }
    if (any_source) losses = Losses(log);
  });
  if (trouble && !collective_failure_) DumpIfAsked(trouble->message);
  for (const auto& [request, verdict] : verdicts) {
    if (verdict.lost_peer < 0 || request->form == Form::kOnDevice) {
      Condemn(*request, verdict.cause);
    } else if (CallOff(*request)) {
      // One that cannot be cancelled has been matched, and stands or falls with its sender.
      request->lost_peer = verdict.lost_peer;
      Doom(*request, verdict.cause);
    }
  }
  // Or a receive from any source could match what a lost rank began to send, and never end.
  for (const Verdict& loss : losses) {
    if (now_ >= loss.cause.fail_after) {
      FailPeer(loss.lost_peer, loss.cause);
    } else {
      review_at_ = std::min(review_at_, loss.cause.fail_after);
    }
  }
}

void Engine::SetTimeout(Request& request, uint64_t timeout_ms) {
  Lock lock(mutex_);
  if (request.complete() || !Deadlines::Has(request) || request.doom) return;
  request.timeout_ms = timeout_ms;
  deadlines_.Remove(request);
  deadlines_.Add(request, After(Clock::now(), timeout_ms));
  // A thread may be asleep until the old one.
  UnlockAndNotify(lock, true);
}

void Engine::ExpireDeadlines() {
  while (now_ >= deadlines_.next()) {
    Request& request = deadlines_.front();
    if (!request.doom) TimeOut(request);
    deadlines_.Remove(request);
  }
}

void Engine::TimeOut(Request& request) {
  const std::string message = Cat("rank ", group_.rank, " timed out after ", request.timeout_ms,
                                  " ms in ", Describe(request.call()));
  if (request.collective()) {
    // It ends like any other rank's, once the roll call has found who is missing.
    membership_->Announce(Kind::kTimedOut, PLAIT_ERROR_TIMEOUT, message);
  } else {
    Condemn(request,
            {PLAIT_ERROR_TIMEOUT, Cat(message, "; check that the other side posts a matching ",
                                      request.view.kind == PLAIT_SEND ? "receive" : "send")});
  }
}

// A rank that died after finishing the collective has left its whole part in shm, so the others
// can finish it too, however late they come.
std::optional<Cause> Engine::CollectiveCause(const EventLog& log, const Request& request) const {
  const auto sequence = static_cast<int64_t>(request.call().sequence);
  std::optional<Cause> cause = log.CollectiveCause(sequence);
  const auto harmless = [&](const Event& event) {
    return event.kind == Kind::kDead && transports_.LastFinished(event.rank) >= sequence;
  };
  if (!cause || request.form == Form::kOnDevice || std::ranges::none_of(log.events(), harmless)) {
    return cause;
  }
  EventLog rest(group_.size);
  for (const Event& event : log.events()) {
    if (!harmless(event)) rest.Add(event);
  }
  return rest.CollectiveCause(sequence) ? cause : std::nullopt;
}

// Nothing if the request may go on for now.
std::optional<Engine::Verdict> Engine::Judge(const EventLog& log, Request& request, bool moving) {
  std::optional<Verdict> verdict;
  const auto consider = [&](const std::optional<Cause>& cause) {
    if (!verdict && cause) verdict = {*cause};
  };
  if (request.collective()) {
    consider(CollectiveCause(log, request));
  } else if (request.view.peer == PLAIT_ANY_SOURCE) {
    verdict = JudgeAnySource(log);
  } else if (request.view.peer != group_.rank) {
    consider(log.PointToPointCause(group_.rank, request.view.peer));
  }
  const bool isolating =
      backend_.Has(PLAIT_CAPABILITY_PEER_ISOLATION) && request.form != Form::kOnDevice;
  if (request.fault) consider(log.PointToPointCause(group_.rank, request.fault->peer));
  // A peer that gives up on a later collective cuts the connections of this one too.
  if (request.collective() ? request.fault.has_value() : !isolating) consider(log.GroupCause());
  if (request.form == Form::kOnDevice && !lane_.open()) {
    // Opening it takes every member. One that has left may just have done its part.
    std::optional<Cause> left = log.CollectiveCause(INT64_MAX);
    if (left) left->report_after = left->fail_after += kExplanationPatience;
    consider(left);
  }
  if (request.fault) {
    consider(Cause{request.fault->status, request.fault->message, request.explain_by});
  }
  if (!verdict) return std::nullopt;

  const bool receives = request.view.kind == PLAIT_RECV;
  const bool hopeless = request.fault || (request.stage == Stage::kNew && !receives);
  const Cause& cause = verdict->cause;
  const bool collects = receives && !hopeless;
  // What the peer had sent may be waiting for this receive, however late that was posted.
  const Time due = hopeless   ? cause.report_after
                   : collects ? std::max(cause.fail_after,
                                         request.posted + (cause.fail_after - cause.report_after))
                              : cause.fail_after;
  if (now_ >= due) {
    // From now, since this rank may itself have been held up.
    request.drain_until = std::min(request.drain_until, now_ + kDrainPatience);
    if (!collects || !moving || now_ >= request.drain_until) return verdict;
  }
  review_at_ = std::min(review_at_, due);
  return std::nullopt;
}

// The peers that can send no more, and did not end in good order.
std::vector<Engine::Verdict> Engine::Losses(const EventLog& log) const {
  std::vector<Verdict> losses;
  for (const Event& event : log.events()) {
    const bool severed =
        event.kind == Kind::kDisconnected && (event.index == -1 || event.index == group_.rank);
    const bool died = log.IsLoss(event);
    if (event.rank == group_.rank || !(severed || died)) continue;
    if (auto cause = log.PointToPointCause(group_.rank, event.rank)) {
      losses.push_back({*std::move(cause), event.rank});
    }
  }
  return losses;
}

// A receive from any source hears of each loss once, and fails for good when nobody is left.
std::optional<Engine::Verdict> Engine::JudgeAnySource(const EventLog& log) const {
  for (const Verdict& loss : Losses(log)) {
    if (!losses_told_[loss.lost_peer]) return loss;
  }
  std::optional<Cause> latest;
  for (int peer = 0; peer < group_.size; ++peer) {
    if (peer == group_.rank) continue;
    const std::optional<Cause> cause = log.PointToPointCause(group_.rank, peer);
    if (!cause) return std::nullopt;
    if (!latest || cause->fail_after > latest->fail_after) latest = cause;
  }
  if (!latest) return std::nullopt;
  latest->message += "; no other rank is left to send";
  return Verdict{*latest};
}

void Engine::Doom(Request& request, const Cause& cause) {
  if (request.doom) return;
  request.doom = CopyOf(cause);
  request.previous_doomed = std::exchange(last_doomed_, &request);
  (request.previous_doomed != nullptr ? request.previous_doomed->next_doomed : first_doomed_) =
      &request;
  doomed_in_queue_ |= request.stage == Stage::kQueued;
  if (request.stage == Stage::kWithSelf) self_transfers_.erase(request.self_entry);
  if (request.work_is_out && (request.form == Form::kStaged || request.confirming)) {
    relay_.Halt(*request.work, FaultOf(cause));
  }
}

void Engine::ForgetDoomed(Request& request) {
  Request* const previous = request.previous_doomed;
  Request* const next = request.next_doomed;
  (previous != nullptr ? previous->next_doomed : first_doomed_) = next;
  (next != nullptr ? next->previous_doomed : last_doomed_) = previous;
}

// If there is no memory for this, the others learn of the failure at their deadlines.
void Engine::Announce(Kind kind, const Cause& cause, int index) {
  Guard([&] { membership_->Announce(kind, cause.status, CopyOf(cause).message, index); });
}

// Whether the plugin gave the task back.
bool Engine::Cancel(const plait_task& task) {
  if (!transports_.Cancel(task)) return false;
  const Task& held = Task::Of(&task);
  return held.owner == this ? static_cast<const Request&>(held).stage == Stage::kReturned
                            : !Context::Holds(task);
}

// Whether it is now out of the plugin's hands, with no harm to any other.
bool Engine::CallOff(Request& transfer) {
  if (transfer.stage == Stage::kWithPlugin) return Cancel(transfer.view);
  return !transfer.work_is_out || transfer.view.peer == group_.rank || Withdraw(transfer);
}

void Engine::Condemn(Request& request, const Cause& cause) {
  if (request.doom) return;
  if (request.fails_with_collectives()) return FailCollectives(cause);
  const bool called_off = CallOff(request);
  Doom(request, cause);
  // Without tags, leaving one out would pair the later transfers wrongly.
  if (request.stage == Stage::kQueued) return FailEverything(cause);
  if (!called_off) FailPeer(PeerOf(request), cause);
}

void Engine::FailCollectives(const Cause& cause) {
  if (!backend_.Has(PLAIT_CAPABILITY_PEER_ISOLATION)) return FailEverything(cause);
  if (collective_failure_) return;
  collective_failure_ = CopyOf(cause);
  troubled_ = true;
  DumpIfAsked(cause.message);
  Announce(Kind::kFailed, cause);
  lane_.Break(FaultOf(cause));
  const bool aborted = transports_.AbortCollectives();
  for (Request* request = first_pending_; request != nullptr; request = request->next) {
    if (!request->fails_with_collectives()) continue;
    const bool stuck = request->confirming && request->work_is_out && !request->work->Over() &&
                       !Withdraw(*request);
    Doom(*request, cause);
    if (stuck) FailPeer(PeerOf(*request), cause);
    if (aborted || request->stage != Stage::kWithPlugin) continue;
    if (!Cancel(request->view)) FailEverything(cause);
  }
  if (aborted) return;
  context_.ForEachHeld([&](const plait_task& task) {
    if (!Cancel(task)) FailPeer(kKinds[task.kind].point_to_point() ? task.peer : -1, cause);
  });
}

// A negative peer is an unknown one.
void Engine::FailPeer(int peer, const Cause& cause) {
  if (peer < 0 || !backend_.Has(PLAIT_CAPABILITY_PEER_ISOLATION)) return FailEverything(cause);
  if (peers_ended_[peer] || peer_failures_.contains(peer)) return;
  if (membership_->Read([&](const EventLog& log) { return log.Gone(peer); }) &&
      transports_.EndPeer(peer)) {
    peers_ended_[peer] = true;
    return DumpIfAsked(cause.message);
  }
  if (Guard([&] { peer_failures_.emplace(peer, cause); }) != PLAIT_OK) return FailEverything(cause);
  troubled_ = true;
  DumpIfAsked(cause.message);
  Announce(Kind::kDisconnected, cause, peer);
  for (Request* request = first_pending_; request != nullptr; request = request->next) {
    if (!request->fails_with_collectives() && request->view.peer == peer) Doom(*request, cause);
  }
  transports_.FailPeer(peer);
}

void Engine::FailEverything(const Cause& cause) {
  if (group_failure_) return;
  group_failure_ = CopyOf(cause);
  if (!collective_failure_) {
    collective_failure_ = CopyOf(cause);
    DumpIfAsked(cause.message);
  }
  troubled_ = true;
  Announce(Kind::kFailed, cause);
  Announce(Kind::kDisconnected, cause, -1);
  for (Request* request = first_pending_; request != nullptr; request = request->next) {
    Doom(*request, cause);
  }
  lane_.Break(FaultOf(cause));
  transports_.Abort();
}

// Finishes the doomed requests whose buffers are free. Runs only when none is in `returned_`.
bool Engine::Reap() {
  if (std::exchange(doomed_in_queue_, false)) {
    for (RequestLine waiting = std::exchange(queue_, {}); !waiting.empty();) {
      if (Request& request = waiting.Pop(); !request.doom) queue_.Push(request);
    }
  }
  bool any = false;
  for (Request* next = first_doomed_; next != nullptr;) {
    Request& request = *std::exchange(next, next->next_doomed);
    const bool held = request.stage == Stage::kWithPlugin || request.work_is_out ||
                      (request.stage == Stage::kInRoutine && context_.holds_any()) ||
                      (request.work && !request.work->Drained());
    if (!held) Finish(request, request.doom->status, request.doom->message);
    any |= !held;
  }
  return any;
}

void Engine::Abort(const std::string& reason) {
  AbortFor({PLAIT_ERROR_ABORTED,
            Cat("rank ", group_.rank, " aborted the group", reason.empty() ? "" : ": ", reason)});
}

void Engine::Abandon() {
  AbortFor(membership_->Read([](const EventLog& log) { return log.GroupCause(); })
               .value_or(Cause{PLAIT_ERROR_ABORTED,
                               Cat("rank ", group_.rank, " is shrinking the group")}));
}

void Engine::AbortFor(const Cause& cause) {
  {
    const std::lock_guard lock(abort_mutex_);
    if (!abort_cause_) abort_cause_ = cause;
    transports_.Abort();
  }
  lane_.Abort();
  Lock lock(mutex_);
  if (exited()) return;
  FailEverything(cause);
  UnlockAndNotify(lock, true);
  Advance(Clock::now());
}

void Engine::Close() {
  const Cause cause{PLAIT_ERROR_ABORTED,
                    Cat("rank ", group_.rank, " destroyed the group with operations pending")};
  Lock lock(mutex_);
  if (exited()) return membership_->Listen(nullptr);
  for (Request* request = first_pending_; request != nullptr; request = request->next) {
    Condemn(*request, cause);
  }
  closing_ = true;
  const Time give_up = Clock::now() + kClosePatience;
  // A callback is the application's own code, and is given as long as it takes.
  const auto worth_waiting = [&] {
    return pending_count_ != 0 && callback_thread_ != std::this_thread::get_id() &&
           (first_pending_ == nullptr || Clock::now() < give_up);
  };
  for (Backoff backoff(kNever); worth_waiting(); lock.lock()) {
    lock.unlock();
    if (!Advance(Clock::now()) && pending_count_ != 0) backoff.Pause();
  }

  // A stream may be busy with the caller's own work for much longer. Its requests still end.
  const bool lingers = lane_.busy() && callback_thread_ != std::this_thread::get_id();
  const std::shared_ptr<Membership> membership = lingers ? membership_ : std::move(membership_);
  const bool stuck = pending_count_ != 0;
  membership->Listen(nullptr);
  summoned_ = false;
  closed_ = !lingers;
  UnlockAndNotify(lock, true);
  Background::DropClosed();
  // Closing delivers the last sends. After the goodbye, their receivers would wait only briefly.
  if (!stuck) transports_.Close();
  membership->Leave("left the group");
  lane_.StopOpening();
  if (!stuck) return lane_.Close();
  // The plugin may still use the tasks, so they and this engine are never freed.
  [[maybe_unused]] const auto* kept = new std::shared_ptr(shared_from_this());
  if (lingers) {
    Warn(Cat(ErrorPrefix(),
             "it was destroyed with operations on a busy stream; wait for them before reusing "
             "their buffers"));
    return Background::Attend(*this, true);
  }
  Warn(Cat(ErrorPrefix(), "the backend ", backend_.name(),
           " ignored an abort, or a callback destroyed its own group; the buffers of the pending ",
           "operations must not be reused"));
}

void Engine::Dump(const std::string& directory) {
  const Lock lock(mutex_);
  DumpLocked(directory, collective_failure_ ? collective_failure_->message : "");
}

void Engine::DumpLocked(const std::string& directory, const std::string& failure) {
  std::vector<Record> pending;
  for (const Request* request = first_pending_;
       request != nullptr && pending.size() < Recorder::kCapacity; request = request->next) {
    pending.push_back(RecordOf(*request, PLAIT_PENDING));
  }
  recorder_.Dump(directory,
                 {settings_.name, membership_->id(), backend_.name(), group_.rank, group_.size,
                  sequence_, failure},
                 pending);
}

void Engine::DumpIfAsked(const std::string& failure) {
  if (!trace_directory_) return;
  try {
    DumpLocked(*trace_directory_, failure);
  } catch (...) {
    Guard([] { Warn(CurrentError().what()); });
  }
}

}  // namespace plait::core
