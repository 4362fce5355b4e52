// How a job leaves loopback: both sides of a MoveRequest.
#pragma once

#include <optional>

#include "core/rendezvous/join.h"
#include "core/rendezvous/ticket.h"

namespace plait::core {

// Asks rank 0 to move, if its desk is on another host's loopback. Throws once rank 0 has refused.
void AskToMove(const JoinRequest& request, const Ticket& ticket);

struct Visit {
  std::optional<MoveRequest> move;  // If it is signed with this rank's secret.
  std::optional<Refusal> refusal;   // If it is not.
};

// Rank 0's look in the store, for a request to the desk `job`.
Visit LookForMoveRequest(const JoinRequest& request, uint64_t job);

// Where rank 0 can listen so that the asking rank reaches it.
std::optional<Address> NetworkHost(const JoinRequest& request, const MoveRequest& move);

}  // namespace plait::core
