// What rank 0's rendezvous server and the other ranks say to each other.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/net/link.h"
#include "core/net/wire.h"
#include "core/rendezvous/join.h"

namespace plait::core {

// What rank 0 publishes in the store, which anyone may be able to read and write.
struct ServerRecord {
  static std::string Key(std::string_view group) { return Cat("plait/", group, "/ticket"); }
  // Throws if it is malformed.
  static ServerRecord Decode(std::string_view text) {
    Reader reader(text);
    return {reader.Number(), Address::Parse(reader.Bytes()), std::string(reader.Bytes())};
  }
  std::string Text() const { return Encode(job, address.ToString(), host); }

  uint64_t job;
  Address address;
  std::string host;  // As HostIdentity gives it.
};

enum class ToServer : uint8_t {
  // Rank, size, the job's name, mesh address, relay address, and whether it is on another host.
  // A rank whose connection broke sends the same again.
  kCheckIn,
  kReady,   // The rank has the list of addresses.
  kGiveUp,  // The rank has timed out. The timeout, in milliseconds.
  kError,   // A status and a message. It may come in place of the check-in.
};

enum class FromServer : uint8_t {
  kList,    // The addresses.
  kFetch,   // The address of the relay that will have them.
  kGo,      // Every rank has the list. The job's key.
  kMoved,   // Look for a new ServerRecord.
  kFailed,  // A status and a message.
};

// Each rank passes the list to this many, so that no rank's traffic grows faster than the list.
constexpr int kFanOut = 8;
constexpr int ParentOf(int rank) { return (rank - 1) / kFanOut; }

inline Credentials JoinCredentials(const JoinRequest& request, uint64_t job) {
  return {Cat("join ", job, " ", request.name), request.secret,
          DialerIdOf(request.name, request.launch)};
}
// Where this rank listens while no rank is known to be on another host.
inline Address FirstHost(const JoinRequest& request) {
  return request.host.loopback() ? request.host : Address::OfInterface("127.0.0.1");
}

// Joins through the server that `record` names. Nothing if that is gone; `problem` then says why.
std::optional<Job> CheckIn(const JoinRequest& request, std::string_view record,
                           std::string& problem);
// Rank 0's part of JoinJob.
Job ServeRendezvous(JoinRequest& request);

}  // namespace plait::core
