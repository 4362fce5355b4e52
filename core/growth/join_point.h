// Where a listening group is found: under a name, in a store.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "core/rendezvous/launcher.h"
#include "core/store/store.h"

namespace plait::core {

struct JoinPoint {
  // Works out the last three fields. That is done once, since a name may stop resolving when its
  // host is lost, just as the survivors must serve in its place.
  void Locate();
  void NoteServer(const Address& server) {
    if (!server.loopback()) network_host = server.host_port().host;
  }

  // A TCP store is dialed once, since whoever serves it changes with the group's members. `at` is
  // one of its name's addresses.
  std::shared_ptr<Store> Open(uint64_t timeout_ms, const std::optional<Address>& at = {}) const;
  std::shared_ptr<Store> Serve() const;
  // For errors.
  std::string ToString() const;

  std::string name;
  std::shared_ptr<Store> store;  // The caller's. Otherwise `url` names one.
  StoreUrl url;
  Secret secret;
  Launch launch;  // The job's, by which a process of another job is known.
  uint64_t lineage = 0;

  std::optional<Address> serve_at{};  // Where this host would serve a TCP store.
  bool names_this_host = false;
  // Where rank 0 awaits newcomers from other hosts while the job itself is on loopback. Empty if
  // nothing says that the job is meant to leave this host.
  std::string network_host{};
};

}  // namespace plait::core
