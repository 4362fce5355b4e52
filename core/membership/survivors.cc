// Agreement on who is left in a group.
//
// In each round a rank proposes a set, and waits for the proposal of everyone in it. If all are the
// same, it decides. Otherwise it goes on with what the proposals share, less those who are gone or
// silent. Sets only get smaller, so this ends. A rank that hears a decision from a member of its
// own set adopts it: the decider will propose no more, so no other set that includes it can win.
// Two sets that exclude each other cannot both hold a majority of the ranks that are not proven
// to be gone. A rank that is only unreachable is in no proposal, but counts against it.
#include <algorithm>

#include "core/membership/membership.h"
#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

using Kind = Event::Kind;
using Ranks = std::vector<int>;

bool Contains(const Ranks& ranks, int rank) { return std::ranges::binary_search(ranks, rank); }

Ranks NotGone(const EventLog& log, int size) {
  Ranks ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (!log.Gone(rank)) ranks.push_back(rank);
  }
  return ranks;
}

const Event* FindDecision(const EventLog& log, const Ranks& proposal) {
  for (const int rank : proposal) {
    if (const Event* decision = log.Find(Kind::kDecision, rank)) return decision;
  }
  return nullptr;
}

struct Tally {
  Ranks ranks;
  bool decided;
  bool adopted = false;
};

Tally CountProposals(const EventLog& log, const Ranks& proposal, int round) {
  if (const Event* decision = FindDecision(log, proposal)) return {decision->ranks, true, true};
  Tally tally{proposal, true};
  for (const int rank : proposal) {
    const Event* theirs = log.Find(Kind::kProposal, rank, round);
    if (theirs == nullptr || log.Gone(rank)) {
      std::erase(tally.ranks, rank);
      tally.decided = false;
    } else if (theirs->ranks != proposal) {
      std::erase_if(tally.ranks, [&](int other) { return !Contains(theirs->ranks, other); });
      tally.decided = false;
    }
  }
  return tally;
}

// The ranks outside the tally that may be alive.
Ranks Unheard(const EventLog& log, const Tally& tally, int size) {
  Ranks unheard;
  for (int rank = 0; rank < size; ++rank) {
    if (!log.ProvenGone(rank) && !Contains(tally.ranks, rank)) unheard.push_back(rank);
  }
  return unheard;
}

bool HasMajority(const EventLog& log, const Tally& tally, int size, Quorum quorum) {
  // An adopted decision needs no check, since the rank that made it had a majority.
  if (tally.adopted) return true;
  const size_t unheard = Unheard(log, tally, size).size();
  const bool half_will_do = quorum == Quorum::kHalfIfReady && log.AllReadyToGrow(tally.ranks);
  return unheard < tally.ranks.size() + (half_will_do ? 1 : 0);
}

void CheckMayGoOn(const EventLog& log, const Tally& tally, int self, int size, Quorum quorum) {
  const auto excludes_self = [&](const Event& event) {
    const bool has_outcome =
        event.kind == Kind::kDecision || (event.kind == Kind::kLeft && !event.ranks.empty());
    return has_outcome && !Contains(event.ranks, self);
  };
  if (!Contains(tally.ranks, self) || std::ranges::any_of(log.events(), excludes_self)) {
    Fail(PLAIT_ERROR_NOT_MEMBER,
         log.Gone(self) ? "this rank is left out, since another cannot connect to it"
                        : "the other ranks went on without this one, which answered late");
  }
  if (!HasMajority(log, tally, size, quorum)) {
    Fail(PLAIT_ERROR_TIMEOUT, NameRanks(Unheard(log, tally, size)),
         " did not call shrink, or cannot be reached, and may be alive; so ",
         NameRanks(tally.ranks), " cannot go on: that needs a majority of the living");
  }
}

}  // namespace

std::vector<int> AgreeOnSurvivors(Membership& membership, uint64_t timeout_ms, Quorum quorum) {
  const int self = membership.rank();
  Tally tally{
      membership.Read([&](const EventLog& log) { return NotGone(log, membership.size()); })};
  // After an earlier call that failed, the last proposal made then still stands.
  int round = 0;
  membership.Read([&](const EventLog& log) {
    while (log.Find(Kind::kProposal, self, round + 1) != nullptr) ++round;
  });
  for (; !tally.decided; ++round) {
    membership.AnnounceRanks(Kind::kProposal, round, tally.ranks);
    const Ranks proposal = membership.Read(
        [&](const EventLog& log) { return log.Find(Kind::kProposal, self, round)->ranks; });
    membership.Await(After(timeout_ms), [&](const EventLog& log) {
      return FindDecision(log, proposal) != nullptr || std::ranges::all_of(proposal, [&](int rank) {
               return log.Gone(rank) || log.Find(Kind::kProposal, rank, round) != nullptr;
             });
    });
    membership.Await(Clock::now() + kDeathProofWait, [&](const EventLog& log) {
      return HasMajority(log, CountProposals(log, proposal, round), membership.size(), quorum);
    });
    membership.Read([&](const EventLog& log) {
      tally = CountProposals(log, proposal, round);
      CheckMayGoOn(log, tally, self, membership.size(), quorum);
    });
  }
  membership.AnnounceRanks(Kind::kDecision, 0, tally.ranks);
  return tally.ranks;
}

}  // namespace plait::core
