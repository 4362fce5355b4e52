#include "core/health/board.h"

#include <algorithm>
#include <array>
#include <utility>

namespace plait::core {
namespace {

using Kind = Notice::Kind;

// A rank may die just after doing its part, while the others are still finishing theirs. A rank
// that waits for one of those waits twice, and must still name the death within 100 ms.
constexpr auto kDeathGrace = 40ms;
// A rank that left in good order has sent all that it meant to, but a network can be slow.
constexpr auto kLeaveGrace = 500ms;
// A rank that has not answered by then is reported as not responding.
constexpr auto kRollCallPatience = 300ms;

}  // namespace

bool Board::Add(Notice notice) {
  if (!positions_.emplace(notice.key(), notices_.size()).second) return false;
  notices_.push_back(std::move(notice));
  return true;
}

const Notice* Board::Find(Kind kind, int rank, int index) const {
  const auto found = positions_.find({kind, rank, index});
  return found != positions_.end() ? &notices_[found->second] : nullptr;
}

bool Board::Gone(int rank) const {
  return Ceased(rank) || Find(Kind::kUnreachable, rank, 0) != nullptr ||
         Find(Kind::kUnreachable, rank, 1) != nullptr;
}

bool Board::Ceased(int rank) const {
  return std::ranges::any_of(std::array{Kind::kDead, Kind::kEnded, Kind::kLeft},
                             [&](Kind kind) { return Find(kind, rank) != nullptr; });
}

bool Board::Died(int rank) const {
  return Find(Kind::kDead, rank) != nullptr && Find(Kind::kLeft, rank) == nullptr;
}

bool Board::IsLoss(const Notice& notice) const {
  if (notice.kind == Kind::kDead) return Died(notice.rank);
  return notice.kind == Kind::kUnreachable && notice.index == 0 && !Died(notice.rank) &&
         Find(Kind::kLeft, notice.rank) == nullptr;
}

bool Board::AnyGone() const {
  return std::ranges::any_of(notices_, [&](const Notice& notice) { return Gone(notice.rank); });
}

std::vector<int> Board::Lost(Time now) const {
  const auto overdue = std::ranges::find(notices_, Kind::kOverdue, &Notice::kind);
  const bool time_is_up = overdue != notices_.end() && now >= overdue->heard + kRollCallPatience;
  std::vector<int> lost;
  for (int rank = 0; rank < size_; ++rank) {
    if (Gone(rank) || (time_is_up && Find(Kind::kPresent, rank) == nullptr)) lost.push_back(rank);
  }
  return lost;
}

// Of the losses and the notices that apply, the first is the root of the trouble. Later ones can
// only make it certain sooner.
template <typename Predicate>
std::optional<Cause> Board::FirstCause(Predicate applies) const {
  std::optional<Cause> cause;
  for (const Notice& notice : notices_) {
    if (!IsLoss(notice) && !applies(notice)) continue;
    if (!cause) {
      cause = Explain(notice);
    } else if (notice.kind == Kind::kFailed) {
      cause->certain = std::min(cause->certain, std::max(notice.heard, cause->worded));
    }
  }
  return cause;
}

std::optional<Cause> Board::CollectiveCause(int64_t sequence) const {
  return FirstCause([&](const Notice& notice) {
    const bool stopped =
        notice.kind == Kind::kLeft || notice.kind == Kind::kFailed || notice.kind == Kind::kOverdue;
    return stopped && notice.sequence < sequence;
  });
}

// If rank 0 dies while it lets the ranks go from its desk, those left there give up with no
// goodbye. The others may find them gone first.
std::optional<Cause> Board::CreationCause() const {
  std::optional<Cause> cause = CollectiveCause(0);
  if (cause && Died(0) && cause->message != Explain(*Find(Kind::kDead, 0)).message) {
    cause->message += "; rank 0 died too, which may be the cause";
  }
  return cause;
}

std::optional<Cause> Board::TransferCause(int self, int peer) const {
  for (const int index : {self, -1}) {
    if (const Notice* severed = Find(Kind::kSevered, peer, index)) return Explain(*severed);
  }
  if (Died(peer)) return Explain(*Find(Kind::kDead, peer));
  for (const int end : {peer, self}) {
    const Notice* unreachable = Find(Kind::kUnreachable, end);
    if (unreachable != nullptr && IsLoss(*unreachable)) return Explain(*unreachable);
  }
  const Notice* left = Find(Kind::kLeft, peer);
  if (left == nullptr) left = Find(Kind::kEnded, peer);
  if (left == nullptr) left = Find(Kind::kUnreachable, peer, 1);
  if (left == nullptr) return std::nullopt;
  // It may well have left because of some other trouble.
  const std::optional<Cause> trouble = GroupCause();
  return Cause{PLAIT_ERROR_PEER_LOST,
               Cat("rank ", peer, " ", left->reason, trouble ? ", and " + trouble->message : ""),
               left->heard, left->heard + kLeaveGrace};
}

std::optional<Cause> Board::GroupCause() const {
  std::optional<Cause> cause = FirstCause([](const Notice& notice) {
    return notice.kind == Kind::kFailed || notice.kind == Kind::kOverdue;
  });
  if (cause) cause->certain = std::max(cause->certain, cause->worded + kDeathGrace);
  return cause;
}

Cause Board::Explain(const Notice& notice) const {
  const Time heard = notice.heard;
  switch (notice.kind) {
    case Kind::kDead:
      return {PLAIT_ERROR_PEER_LOST,
              Cat("rank ", notice.rank, " died; see its output for why, or shrink the group"),
              heard, heard + kDeathGrace};
    case Kind::kUnreachable:
      // Proof of its death may be on the way, from a rank that saw more.
      return {PLAIT_ERROR_PEER_LOST, Cat("rank ", notice.rank, " ", notice.reason),
              heard + kDeathGrace, heard + kDeathGrace};
    case Kind::kLeft:
      return {PLAIT_ERROR_PEER_LOST,
              Cat("rank ", notice.rank, " ", notice.reason,
                  notice.sequence > 0 ? Cat(" after collective #", notice.sequence)
                                      : " before any collective"),
              heard, heard};
    case Kind::kOverdue:
      return CallRoll(notice);
    case Kind::kSevered:
      return {notice.status, notice.reason, heard, heard + kDeathGrace};
    default:
      return {notice.status, notice.reason, heard, heard};
  }
}

Cause Board::CallRoll(const Notice& overdue) const {
  std::vector<int> late;
  std::vector<int> gone;
  std::vector<int> silent;
  for (int rank = 0; rank < size_; ++rank) {
    if (const Notice* present = Find(Kind::kPresent, rank)) {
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
