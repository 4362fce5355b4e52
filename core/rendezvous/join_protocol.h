// What rank 0's desk and the other ranks say to each other.
#pragma once

#include <optional>

#include "core/net/link.h"
#include "core/net/wire.h"
#include "core/rendezvous/join.h"
#include "core/rendezvous/ticket.h"

namespace plait::core {

enum class ToDesk : uint8_t {
  // Rank, size, the job's name, mesh address, relay address, and whether it is on another host.
  // A rank whose connection broke sends the same again.
  kCheckIn,
  kReady,    // It has the list.
  kGiveUp,   // Its timeout.
  kTrouble,  // A status and a message. It may come in place of the check-in.
};

enum class FromDesk : uint8_t {
  kList,    // The addresses.
  kFetch,   // The address of the relay that will have them.
  kGo,      // Every rank has them. The job's key.
  kMoved,   // Look for a new ticket.
  kFailed,  // A status and a message.
};

// Each rank passes the list to this many, so that no rank's traffic grows faster than the list.
constexpr int kFanOut = 8;
constexpr int ParentOf(int rank) { return (rank - 1) / kFanOut; }

inline Credentials JoinCredentials(const JoinRequest& request, uint64_t job) {
  return {Cat("join ", job, " ", request.name), request.secret,
          CallerOf(request.name, request.launch)};
}
// Where this rank listens while no rank is known to be on another host.
inline Address FirstHost(const JoinRequest& request) {
  return request.host.loopback() ? request.host : Address::OfInterface("127.0.0.1");
}

// Nothing if the ticket leads to no desk that is still open. Sets `problem` to why.
std::optional<Job> CheckIn(const JoinRequest& request, std::string_view ticket,
                           std::string& problem);
// Rank 0's part.
Job Lead(JoinRequest& request);

}  // namespace plait::core
