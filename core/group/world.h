// Makes the membership of a new job: reads the launcher, opens the store, joins, and starts the
// mesh.
#pragma once

#include <memory>

#include "core/group/group_config.h"
#include "core/membership/bootstrap.h"
#include "core/rendezvous/launcher.h"
#include "core/store/store.h"

namespace plait::core {

Launch LaunchOf(const plait_group_config& given);

// `store` is the one that `given` names, if any. Sets the local rank in `config`.
std::shared_ptr<Membership> JoinWorld(const plait_group_config& given, const Launch& launch,
                                      std::shared_ptr<Store> store, const Deadline& deadline,
                                      GroupConfig& config);

}  // namespace plait::core
