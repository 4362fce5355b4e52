// In each round a rank proposes a set, and waits for the proposal of everyone in it. If all are the
// same, it decides. Otherwise it goes on with what the proposals share, less those who are gone or
// silent. Sets only get smaller, so this ends. A rank that hears a decision from a member of its
// own set adopts it: the decider will propose no more, so no other set that includes it can win.
// Two sets that exclude each other cannot both hold a majority of the ranks that are not proven
// to have ceased. A rank that is only unreachable is in no proposal, but counts against it.
#include "core/health/survivors.h"

#include <algorithm>
#include <optional>

namespace plait::core {
namespace {

using Kind = Notice::Kind;
using Ranks = std::vector<int>;

// How long proof of a death may come after the news that the rank is unreachable.
constexpr auto kEvidencePatience = 500ms;

bool Contains(const Ranks& ranks, int rank) { return std::ranges::binary_search(ranks, rank); }

Ranks NotGone(const Board& board, int size) {
  Ranks ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (!board.Gone(rank)) ranks.push_back(rank);
  }
  return ranks;
}

const Notice* FindDecision(const Board& board, const Ranks& proposal) {
  for (const int rank : proposal) {
    if (const Notice* decision = board.Find(Kind::kDecision, rank)) return decision;
  }
  return nullptr;
}

struct Tally {
  Ranks ranks;
  bool decided;
  bool adopted = false;
};

Tally Count(const Board& board, const Ranks& proposal, int round) {
  if (const Notice* decision = FindDecision(board, proposal)) return {decision->ranks, true, true};
  Tally tally{proposal, true};
  for (const int rank : proposal) {
    const Notice* theirs = board.Find(Kind::kProposal, rank, round);
    if (theirs == nullptr || board.Gone(rank)) {
      std::erase(tally.ranks, rank);
      tally.decided = false;
    } else if (theirs->ranks != proposal) {
      std::erase_if(tally.ranks, [&](int other) { return !Contains(theirs->ranks, other); });
      tally.decided = false;
    }
  }
  return tally;
}

// Those outside the tally that may be alive.
Ranks Unheard(const Board& board, const Tally& tally, int size) {
  Ranks unheard;
  for (int rank = 0; rank < size; ++rank) {
    if (!board.Ceased(rank) && !Contains(tally.ranks, rank)) unheard.push_back(rank);
  }
  return unheard;
}

bool HasMajority(const Board& board, const Tally& tally, int size) {
  // Whoever decided first has checked.
  return tally.adopted || Unheard(board, tally, size).size() < tally.ranks.size();
}

void CheckStanding(const Board& board, const Tally& tally, int self, int size) {
  const auto excludes_self = [&](const Notice& notice) {
    const bool has_outcome =
        notice.kind == Kind::kDecision || (notice.kind == Kind::kLeft && !notice.ranks.empty());
    return has_outcome && !Contains(notice.ranks, self);
  };
  if (!Contains(tally.ranks, self) || std::ranges::any_of(board.notices(), excludes_self)) {
    Fail(PLAIT_ERROR_NOT_MEMBER,
         board.Gone(self) ? "this rank is left out, since another cannot connect to it"
                          : "the other ranks went on without this one, which answered late");
  }
  if (!HasMajority(board, tally, size)) {
    Fail(PLAIT_ERROR_TIMEOUT, NameRanks(Unheard(board, tally, size)),
         " did not call shrink, or cannot be reached, and may be alive; so ",
         NameRanks(tally.ranks), " cannot go on: that needs a majority of the living");
  }
}

}  // namespace

std::vector<int> AgreeOnSurvivors(Roster& roster, uint64_t timeout_ms) {
  const int self = roster.rank();
  Tally tally{roster.Read([&](const Board& board) { return NotGone(board, roster.size()); })};
  // After an earlier call that failed, the last proposal made then still stands.
  int round = 0;
  roster.Read([&](const Board& board) {
    while (board.Find(Kind::kProposal, self, round + 1) != nullptr) ++round;
  });
  for (; !tally.decided; ++round) {
    roster.AnnounceRanks(Kind::kProposal, round, tally.ranks);
    const Ranks proposal = roster.Read(
        [&](const Board& board) { return board.Find(Kind::kProposal, self, round)->ranks; });
    roster.Await(After(timeout_ms), [&](const Board& board) {
      return FindDecision(board, proposal) != nullptr ||
             std::ranges::all_of(proposal, [&](int rank) {
               return board.Gone(rank) || board.Find(Kind::kProposal, rank, round) != nullptr;
             });
    });
    roster.Await(Clock::now() + kEvidencePatience, [&](const Board& board) {
      return HasMajority(board, Count(board, proposal, round), roster.size());
    });
    roster.Read([&](const Board& board) {
      tally = Count(board, proposal, round);
      CheckStanding(board, tally, self, roster.size());
    });
  }
  roster.AnnounceRanks(Kind::kDecision, 0, tally.ranks);
  return tally.ranks;
}

}  // namespace plait::core
