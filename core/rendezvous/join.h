// How the ranks of a new job find each other. Rank 0 runs a rendezvous server, and publishes its
// address in the store. The others check in there, the list of addresses spreads down a tree, and
// rank 0 removes its record. So the store holds a key only for a moment, and can be used again; and
// a record that a dead job left behind leads nowhere.
//
// Every job starts on loopback. A rank that finds itself on another host says so through the store,
// and rank 0 moves to the network. The store may be open to anyone, so the request is signed.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/rendezvous/launcher.h"
#include "core/store/store.h"
#include "core/text/text.h"

namespace plait::core {

struct Job {
  uint64_t id;
  std::vector<std::string> addresses;  // Of each rank's control mesh.
  std::string key;                     // Random, and never in the store.
  // Of each rank's process, which keeps it when its group grows and so moves to another mesh.
  std::vector<uint64_t> identities{};
};

// "10.0.0.1" of a Job's "10.0.0.1:41234".
inline std::string_view HostOf(std::string_view address) {
  return address.substr(0, address.rfind(':'));
}

// The key under which a running group tells newcomers where it listens.
inline std::string ListeningKey(std::string_view group) {
  return Cat("plait/", group, "/listening");
}

// Whether other hosts must reach a store that is served at "localhost".
bool ServesEverywhere(const StoreUrl& url, const Launch& launch, const Secret& secret);
// This host's address on its way to the store, or else to the host of rank 0, if either is known.
std::optional<Address> RouteToJob(const Launch& launch, const Store* store);

struct JoinRequest {
  std::string name;
  Launch launch;
  Secret secret;
  uint64_t timeout_ms;
  Time deadline;
  // Where to listen if the job spans hosts. Loopback if that is not known.
  Address host;
  bool host_is_fixed;  // By the user, so that loopback means loopback.
  // Makes this rank's mesh listen on a host, in place of any earlier one. Returns the address.
  std::function<Address(const Address& host)> listen;
  std::shared_ptr<Store> store;
  // Optional. Opens the store again if it closes, as one left from rank 0's previous join will.
  std::function<std::shared_ptr<Store>()> reopen;
};

// Names this rank to the listeners that it dials.
DialerId DialerIdOf(std::string_view name, const Launch& launch);

Job JoinJob(JoinRequest request);

}  // namespace plait::core
