// The mismatch check: finds out whether the ranks are making the same call.
//
// The ranks swap the least and the greatest fingerprint that they have seen, in the rounds of the
// butterfly. Who sends these headers to whom does not depend on the call, so they match even if the
// calls do not. The call's own data travels in the same rounds: short data behind a header, and
// longer data in speculative messages beside it. A rank that sees a disagreement abandons those,
// finishes the rounds with headers alone, and throws. So every rank names the same two calls.
//
// While the check is pending, an algorithm writes only scratch. It either begins with all the
// rounds of the butterfly, through Exchange, or calls FinishCheck first.
//
// With two levels, each host first compares its own ranks, in shm. The rounds then run on the first
// rail, and on any other that the call uses, and each host's first rank tells the rest the outcome.
#pragma once

#include <array>
#include <cstdint>

#include "core/algorithms/butterfly.h"
#include "core/executor/team.h"

namespace plait::core {

class MismatchCheck {
 public:
  struct RankedCall {
    plait_fingerprint fingerprint;
    int64_t rank;
  };
  // The least and the greatest fingerprint seen, each with the lowest rank that has it.
  struct Header {
    RankedCall least;
    RankedCall greatest;
  };

  MismatchCheck(Team& whole, const plait_fingerprint& own);
  MismatchCheck(const MismatchCheck&) = delete;
  MismatchCheck& operator=(const MismatchCheck&) = delete;

  // The team on which to run the call, once Begin has ended.
  Team& team() { return team_; }
  std::pmr::memory_resource* pool() { return team_.pool(); }
  bool pending() const { return pending_; }

  // With two levels, compares this host's ranks. Once that has ended, shm can be given the call.
  Routine Begin();
  // One round of the butterfly on `team`, which is the whole group or a rail.
  Routine Carry(Team& team, Butterfly round, Butterfly::Messages messages);
  // See ShareWithHost. `message` begins with room for a header.
  Routine Conclude(Routine across_hosts, Bytes message);

 private:
  Routine CompareWithinHost();
  // Also takes out of `messages` those that go behind a header. Returns where the one that comes
  // that way belongs.
  Bytes AddHeaders(Team& team, const Butterfly& round, Butterfly::Messages& messages);
  void Merge(const Header& heard);
  bool agrees() const;

  Team team_;
  Header seen_;
  bool pending_ = true;
  Bytes incoming_;
  std::array<Bytes, 2> outgoing_;  // By side.
};

inline bool CheckIsPending(const Team& team) {
  return team.check() != nullptr && team.check()->pending();
}

// Runs one round of the butterfly, which carries the check if that is pending.
Routine Exchange(Team& team, const Butterfly& round, const Butterfly::Messages& messages);

// Runs the check with no data, if it is pending.
Routine FinishCheck(Team& team);

// Scratch for a result that a host's first rank gives to the others, behind the check's outcome.
struct HostResult {
  HostResult(Team& team, uint64_t bytes)
      : message(team.Scratch(sizeof(MismatchCheck::Header) + bytes)), data(message.last(bytes)) {}

  Bytes message;
  Bytes data;
};

// Runs this rank's part on its rail, if it has one, and then broadcasts `result` from the host's
// first rank. That ends the check.
Routine ShareWithHost(Team& team, Routine across_hosts, HostResult result);

}  // namespace plait::core
