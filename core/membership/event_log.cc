#include "core/membership/event_log.h"

#include <algorithm>
#include <array>
#include <utility>

namespace plait::core {
namespace {

using Kind = Event::Kind;

// A rank may die just after doing its part, while the others are still finishing theirs. A rank
// that waits for one of those waits twice, and must still name the death within 100 ms.
constexpr auto kDeathGrace = 40ms;
// A rank that left in good order has sent all that it meant to, but a network can be slow.
constexpr auto kLeaveGrace = 500ms;
// A rank that has not answered by then is reported as not responding.
constexpr auto kRollCallPatience = 300ms;

}  // namespace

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
  return Ceased(rank) || Find(Kind::kUnreachable, rank, 0) != nullptr ||
         Find(Kind::kUnreachable, rank, 1) != nullptr;
}

bool EventLog::Ceased(int rank) const {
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

std::vector<int> EventLog::Lost(Time now) const {
  const auto overdue = std::ranges::find(events_, Kind::kTimedOut, &Event::kind);
  const bool time_is_up = overdue != events_.end() && now >= overdue->heard + kRollCallPatience;
  std::vector<int> lost;
  for (int rank = 0; rank < size_; ++rank) {
    if (Gone(rank) || (time_is_up && Find(Kind::kResponsive, rank) == nullptr))
      lost.push_back(rank);
  }
  return lost;
}

// Of the losses and the events that apply, the first is the root of the trouble. Later ones can
// only make it certain sooner.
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

// If rank 0 dies while it lets the ranks go from its desk, those left there give up with no
// goodbye. The others may find them gone first.
std::optional<Cause> EventLog::CreationCause() const {
  std::optional<Cause> cause = CollectiveCause(0);
  if (cause && Died(0) && cause->message != Explain(*Find(Kind::kDead, 0)).message) {
    cause->message += "; rank 0 died too, which may be the cause";
  }
  return cause;
}

std::optional<Cause> EventLog::PointToPointCause(int self, int peer) const {
  for (const int index : {self, -1}) {
    if (const Event* severed = Find(Kind::kDisconnected, peer, index)) return Explain(*severed);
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
  // It may well have left because of some other trouble.
  const std::optional<Cause> trouble = GroupCause();
  return Cause{PLAIT_ERROR_PEER_LOST,
               Cat("rank ", peer, " ", left->reason, trouble ? ", and " + trouble->message : ""),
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
      return CallRoll(event);
    case Kind::kDisconnected:
      return {event.status, event.reason, heard, heard + kDeathGrace};
    default:
      return {event.status, event.reason, heard, heard};
  }
}

Cause EventLog::CallRoll(const Event& overdue) const {
  std::vector<int> late;
  std::vector<int> gone;
  std::vector<int> silent;
  for (int rank = 0; rank < size_; ++rank) {
    if (const Event* present = Find(Kind::kResponsive, rank)) {
      if (present->sequence <= overdue.sequence) late.push_back(rank);
    } else {
      (Gone(rank) ? gone : silent).push_back(rank);
    }
  }
  std::string message = overdue.reason;
  if (!late.empty()) message += Cat("; ", NameRanks(late), " had not called it");
  if (!gone.empty()) message += Cat("; ", NameRanks(gone), " had ended");
  if (!silent.empty()) {
    message += Cat("; ", NameRanks(silent), " did not respond (",
                   overdue.sequence < 0 ? "not creating this group, " : "", "stopped, or cut off)");
  }
  if (message == overdue.reason) {
    message +=
        "; every rank had called it, so it needs more time, or the backend is stuck, or the "
        "link between two ranks is cut";
  }
  const Time ready = silent.empty() ? overdue.heard : overdue.heard + kRollCallPatience;
  return {PLAIT_ERROR_TIMEOUT, message, ready, ready};
}

}  // namespace plait::core
