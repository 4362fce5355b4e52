// How a job leaves loopback: a rank on another host asks rank 0, through the store, to move its
// rendezvous server to the network.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/net/wire.h"
#include "core/rendezvous/protocol.h"

namespace plait::core {

// In the store, which anyone may be able to read and write.
struct MoveRequest {
  static std::string Key(std::string_view group) { return Cat("plait/", group, "/move"); }
  // Holds the signature of a request that rank 0 could not verify.
  static std::string RefusalKey(std::string_view group) { return Cat("plait/", group, "/refused"); }
  static MoveRequest Decode(std::string_view text) {
    Reader reader(text);
    return {reader.Number(),
            {reader.Number(), reader.Number()},
            std::string(reader.Bytes()),
            reader.Strings(),
            std::string(reader.Bytes())};
  }
  std::string Signed() const { return Encode(job, dialer.job, dialer.rank, host, addresses); }
  std::string Text() const { return Signed() + Encode(signature); }

  uint64_t job;
  DialerId dialer;
  std::string host;
  std::vector<std::string> addresses;
  std::string signature{};
};

// Asks rank 0 to move, if its server is on another host's loopback. Throws once rank 0 has refused.
void AskToMove(const JoinRequest& request, const ServerRecord& record);

struct MoveLookup {
  std::optional<MoveRequest> move;          // If it is signed with this rank's secret.
  std::optional<AuthFailure> auth_failure;  // If it is not.
};

// Rank 0 looks in the store for a request to its server, whose id is `job`.
MoveLookup LookForMoveRequest(const JoinRequest& request, uint64_t job);

// Where rank 0 can listen so that the asking rank reaches it.
std::optional<Address> NetworkHost(const JoinRequest& request, const MoveRequest& move);

}  // namespace plait::core
