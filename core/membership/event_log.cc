#include "core/membership/event_log.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "core/operation/traits.h"
#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {

using Kind = Event::Kind;

std::string EncodeEvent(const Event& event) {
  return Encode(event.kind, event.rank, event.index, event.sequence, event.status, event.reason,
                event.ranks);
}

Event DecodeEvent(Reader& reader, int size) {
  Event event{.kind = reader.Number<Event::Kind>(),
              .rank = reader.Index(size),
              .index = reader.Number<int>(),
              .sequence = reader.Number<int64_t>(),
              .status = KnownFailure(reader.Number<plait_status>()),
              .reason = std::string(reader.Bytes()),
              .ranks = reader.List([&] { return reader.Index(size); })};
  if (event.kind > Event::Kind::kAdmitted || event.sequence == INT64_MAX ||
      std::ranges::adjacent_find(event.ranks, std::greater_equal()) != event.ranks.end()) {
    Reader::Malformed();
  }
  return event;
}

bool EventLog::Add(Event event) {
  if (!positions_.emplace(event.key(), events_.size()).second) return false;
  events_.push_back(std::move(event));
  return true;
}

const Event* EventLog::Find(Kind kind, int rank, int index) const {
  const auto found = positions_.find({kind, rank, index});
  return found != positions_.end() ? &events_[found->second] : nullptr;
}

bool EventLog::Gone(int rank) const {
  return ProvenGone(rank) || Find(Kind::kUnreachable, rank, 0) != nullptr ||
         Find(Kind::kUnreachable, rank, 1) != nullptr;
}

bool EventLog::ProvenGone(int rank) const {
  return std::ranges::any_of(std::array{Kind::kDead, Kind::kEnded, Kind::kLeft},
                             [&](Kind kind) { return Find(kind, rank) != nullptr; });
}

bool EventLog::Died(int rank) const {
  return Find(Kind::kDead, rank) != nullptr && Find(Kind::kLeft, rank) == nullptr;
}

bool EventLog::IsLoss(const Event& event) const {
  if (event.kind == Kind::kDead) return Died(event.rank);
  return event.kind == Kind::kUnreachable && event.index == 0 && !Died(event.rank) &&
         Find(Kind::kLeft, event.rank) == nullptr;
}

bool EventLog::AnyGone() const {
  return std::ranges::any_of(events_, [&](const Event& event) { return Gone(event.rank); });
}

bool EventLog::AllReadyToGrow(const std::vector<int>& ranks) const {
  return std::ranges::all_of(ranks,
                             [&](int rank) { return Find(Kind::kReadyToGrow, rank) != nullptr; });
}

bool EventLog::HasAbort(AbortScope scope) const {
  return std::ranges::any_of(events_, [&](const Event& event) {
    return event.kind == Kind::kReadyForAbort && event.index >= static_cast<int>(scope);
  });
}

std::vector<int> EventLog::Lost(Time now) const {
  const auto timeout = std::ranges::find(events_, Kind::kTimedOut, &Event::kind);
  const bool time_is_up = timeout != events_.end() && now >= timeout->heard + kTimeoutReplyWait;
  std::vector<int> lost;
  for (int rank = 0; rank < size_; ++rank) {
    if (Gone(rank) || (time_is_up && Find(Kind::kResponsive, rank) == nullptr))
      lost.push_back(rank);
  }
  return lost;
}

// The root cause is the first event that is a loss or that `applies`. A later kFailed can only
// bring its `fail_after` forward.
template <typename Predicate>
std::optional<Cause> EventLog::FirstCause(Predicate applies) const {
  std::optional<Cause> cause;
  for (const Event& event : events_) {
    if (!IsLoss(event) && !applies(event)) continue;
    if (!cause) {
      cause = Explain(event);
    } else if (event.kind == Kind::kFailed) {
      cause->fail_after = std::min(cause->fail_after, std::max(event.heard, cause->report_after));
    }
  }
  return cause;
}

std::optional<Cause> EventLog::CollectiveCause(int64_t sequence) const {
  return FirstCause([&](const Event& event) {
    const bool stopped =
        event.kind == Kind::kLeft || event.kind == Kind::kFailed || event.kind == Kind::kTimedOut;
    return stopped && event.sequence < sequence;
  });
}

// If rank 0 dies just as the rendezvous ends, the ranks that it had not yet released give up with
// no goodbye. The others may see those as dead before they see rank 0 so.
std::optional<Cause> EventLog::CreationCause() const {
  std::optional<Cause> cause = CollectiveCause(0);
  if (cause && Died(0) && cause->message != Explain(*Find(Kind::kDead, 0)).message) {
    cause->message += "; rank 0 died too, which may be the cause";
  }
  return cause;
}

std::optional<Cause> EventLog::PointToPointCause(int self, int peer) const {
  for (const int index : {self, -1}) {
    if (const Event* disconnected = Find(Kind::kDisconnected, peer, index))
      return Explain(*disconnected);
  }
  if (Died(peer)) return Explain(*Find(Kind::kDead, peer));
  for (const int end : {peer, self}) {
    const Event* unreachable = Find(Kind::kUnreachable, end);
    if (unreachable != nullptr && IsLoss(*unreachable)) return Explain(*unreachable);
  }
  const Event* left = Find(Kind::kLeft, peer);
  if (left == nullptr) left = Find(Kind::kEnded, peer);
  if (left == nullptr) left = Find(Kind::kUnreachable, peer, 1);
  if (left == nullptr) return std::nullopt;
  // It may well have left because of some other failure.
  const std::optional<Cause> failure = GroupCause();
  return Cause{PLAIT_ERROR_PEER_LOST,
               Cat("rank ", peer, " ", left->reason, failure ? ", and " + failure->message : ""),
               left->heard, left->heard + kLeaveGrace};
}

std::optional<Cause> EventLog::GroupCause() const {
  std::optional<Cause> cause = FirstCause([](const Event& event) {
    return event.kind == Kind::kFailed || event.kind == Kind::kTimedOut;
  });
  if (cause) cause->fail_after = std::max(cause->fail_after, cause->report_after + kDeathGrace);
  return cause;
}

Cause EventLog::Explain(const Event& event) const {
  const Time heard = event.heard;
  switch (event.kind) {
    case Kind::kDead:
      return {PLAIT_ERROR_PEER_LOST,
              Cat("rank ", event.rank, " died; see its output for why, or shrink the group"), heard,
              heard + kDeathGrace};
    case Kind::kUnreachable:
      // Proof of its death may be on the way, from a rank that saw more.
      return {PLAIT_ERROR_PEER_LOST, Cat("rank ", event.rank, " ", event.reason),
              heard + kDeathGrace, heard + kDeathGrace};
    case Kind::kLeft:
      return {PLAIT_ERROR_PEER_LOST,
              Cat("rank ", event.rank, " ", event.reason,
                  event.sequence > 0 ? Cat(" after collective #", event.sequence)
                                     : " before any collective"),
              heard, heard};
    case Kind::kTimedOut:
      return ExplainTimeout(event);
    case Kind::kDisconnected:
      return {event.status, event.reason, heard, heard + kDeathGrace};
    default:
      return {event.status, event.reason, heard, heard};
  }
}

Cause EventLog::ExplainTimeout(const Event& timeout) const {
  std::vector<int> late;
  std::vector<int> gone;
  std::vector<int> silent;
  for (int rank = 0; rank < size_; ++rank) {
    if (const Event* answer = Find(Kind::kResponsive, rank)) {
      if (answer->sequence <= timeout.sequence) late.push_back(rank);
    } else {
      (Gone(rank) ? gone : silent).push_back(rank);
    }
  }
  std::string message = timeout.reason;
  if (!late.empty()) message += Cat("; ", NameRanks(late), " had not called it");
  if (!gone.empty()) message += Cat("; ", NameRanks(gone), " had ended");
  if (!silent.empty()) {
    message += Cat("; ", NameRanks(silent), " did not respond (",
                   timeout.sequence < 0 ? "not creating this group, " : "", "stopped, or cut off)");
  }
  if (message == timeout.reason) {
    message +=
        "; every rank had called it, so it needs more time, or the backend is stuck, or the "
        "link between two ranks is cut";
  }
  const Time ready = silent.empty() ? timeout.heard : timeout.heard + kTimeoutReplyWait;
  return {PLAIT_ERROR_TIMEOUT, message, ready, ready};
}

}  // namespace plait::core
