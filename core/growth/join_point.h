// Where a listening group is found: under a name, in a store.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/rendezvous/launcher.h"
#include "core/store/store.h"

namespace plait::core {

struct JoinPoint {
  // A TCP store is dialed once, since whoever serves it changes with the group's members.
  std::shared_ptr<Store> Open(uint64_t timeout_ms) const;
  std::shared_ptr<Store> Serve(uint64_t timeout_ms) const;
  // These two are for a TCP store.
  bool IsOnThisHost() const;
  bool IsLoopbackOnly() const;
  // Where newcomers from other hosts could reach a job that is on loopback so far. Loopback if
  // nothing says that it is meant to leave this host.
  Address NetworkHost() const;
  void NoteServer(const Address& server) {
    if (!server.loopback()) last_host = server.host_port().host;
  }
  // For errors.
  std::string ToString() const;

  std::string name;
  std::shared_ptr<Store> store;  // The caller's. Otherwise `url` names one.
  StoreUrl url;
  Secret secret;
  Launch launch;  // The job's, by which a process of another job is known.
  uint64_t lineage = 0;
  // The IP address of the last rank 0's server, if it was off loopback. While the job itself is on
  // loopback, the next rank 0 listens there too, whatever its own options are.
  std::string last_host{};
};

}  // namespace plait::core
