// A group's validated configuration, and the steps by which its members build an engine from it.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/engine/engine.h"
#include "core/growth/protocol.h"
#include "core/membership/bootstrap.h"
#include "core/registry/backend.h"
#include "core/rendezvous/launcher.h"
#include "core/store/store.h"

namespace plait::core {

// How a world was made, which is where its groups listen by default.
struct Origin {
  Launch launch;
  std::string rendezvous;
  std::weak_ptr<Store> store;
  bool from_store;
};

struct GroupConfig {
  // Both load the backend and read the options, so that bad input fails before any waiting.
  static GroupConfig ForWorld(const plait_group_config& given);
  GroupConfig ForChild(const plait_group_config& given, std::string default_name) const;
  // This config with "auto" yet to choose, since newcomers may be on other hosts.
  GroupConfig ForGrowth() const;
  GroupTerms Terms() const;
  // What can be checked before the group's terms are known.
  static void CheckForNewcomer(const plait_group_config& given);
  // How long create, join and merge wait for the others. `parent` is that of a group that merges.
  static uint64_t StartTimeout(const plait_group_config& given,
                               const GroupConfig* parent = nullptr);
  // Throws unless the result meets `terms`. `parent` is that of a group that merges.
  static GroupConfig ForNewcomer(const plait_group_config& given, const GroupTerms& terms,
                                 const GroupConfig* parent);

  // Checks that the members' configs agree, makes the choice if the backend is "auto", and opens
  // it. Fails on all or on none, unless a rank dies.
  std::shared_ptr<Engine> Build(const std::shared_ptr<Membership>& membership,
                                Bootstrap& bootstrap) const;

  std::string name;
  const Backend* backend;
  Options options;
  uint64_t timeout_ms;
  // "auto" was asked for, so device memory goes to the plugin that provides it.
  bool finds_device_backend;
  DeviceChoice device{};
  std::shared_ptr<const Origin> origin{};
  // "auto" found that ucx cannot connect. A world shares this with all groups made from it.
  std::shared_ptr<std::atomic<bool>> ucx_failed = std::make_shared<std::atomic<bool>>();
};

}  // namespace plait::core
