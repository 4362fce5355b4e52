// From a config to the members of a new job: the launcher, the store, the join and the mesh.
#pragma once

#include <memory>

#include "core/group/group_config.h"
#include "core/rendezvous/join.h"

namespace plait::core {

Launch LaunchOf(const plait_group_config& config);

// `store` is the one that the config names, if it does. Sets the blueprint's local rank.
std::shared_ptr<Membership> JoinWorld(const plait_group_config& config, const Launch& launch,
                                      std::shared_ptr<Store> store, const Deadline& deadline,
                                      GroupConfig& blueprint);

}  // namespace plait::core
