#include "core/executor/fault.h"

#include "core/abi/guard.h"
#include "core/operation/fingerprint.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

std::string DescribeOutcome(const plait_task& task, const plait_outcome& outcome, int rank) {
  const plait_fingerprint* const own =
      outcome.own_fingerprint != nullptr ? outcome.own_fingerprint : task.fingerprint;
  if (outcome.status == PLAIT_ERROR_MISMATCH && outcome.peer_fingerprint != nullptr &&
      own != nullptr) {
    return DescribeMismatch(rank, Unpack(*own), outcome.peer, Unpack(*outcome.peer_fingerprint));
  }
  const char* why = outcome.message != nullptr ? outcome.message : kStatuses[outcome.status].name;
  return outcome.status == PLAIT_ERROR_PEER_LOST
             ? Cat("rank ", rank, " lost ",
                   outcome.peer < 0 ? "a peer" : Cat("rank ", outcome.peer), ": ", why)
             : Cat("the backend failed on rank ", rank, ": ", why);
}

}  // namespace

Fault Fault::FromOutcome(const plait_task& task, const plait_outcome& outcome, int rank) {
  return {outcome.status, outcome.peer,
          TryFormat([&] { return DescribeOutcome(task, outcome, rank); })};
}

Fault Fault::FromWrongLength(const plait_task& task, const plait_outcome& outcome, int rank) {
  return {PLAIT_ERROR_MISMATCH, outcome.peer, TryFormat([&] {
            return Cat("ranks disagree: rank ", rank, " expected ", task.count, " bytes but rank ",
                       outcome.peer, " sent ", outcome.bytes, "; use check=on to see their calls");
          })};
}

Fault Fault::FromException(int rank) {
  const Error error = CurrentError();
  return {error.status(), -1, TryFormat([&] {
            return rank < 0 ? error.what() : Cat("on rank ", rank, ", ", error.what());
          })};
}

}  // namespace plait::core
