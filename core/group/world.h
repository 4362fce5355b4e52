// From a config to a job: reads the launcher, finds the store, joins, and starts the mesh.
#pragma once

#include <memory>

#include "core/group/group_config.h"
#include "core/growth/join_point.h"
#include "core/membership/bootstrap.h"
#include "core/membership/socket_mesh.h"
#include "core/rendezvous/launcher.h"
#include "core/store/store.h"

namespace plait::core {

Launch LaunchOf(const plait_group_config& given);
// Its rank may be PLAIT_ANY_RANK.
Launch NewcomerLaunchOf(const plait_group_config& given);
// `auth` is the option.
Secret SecretOf(bool auth, const Launch& launch);
int LocalRank(const Job& job, int rank);

// In all of these, `store` is the one that `given` names, if any.
void CheckOneRendezvous(const plait_group_config& given, const Store* store);
JoinPoint JoinPointToListenAt(const plait_group_config& given, std::shared_ptr<Store> store,
                              const GroupConfig& config);
// `parent` is that of a group that merges.
JoinPoint JoinPointToJoinAt(const plait_group_config& given, std::shared_ptr<Store> store,
                            const Launch& launch, const GroupConfig* parent = nullptr);
// Sets the local rank and the origin in `config`.
std::shared_ptr<Membership> JoinWorld(const plait_group_config& given, const Launch& launch,
                                      std::shared_ptr<Store> store, const Deadline& deadline,
                                      GroupConfig& config);

// The membership of all the job's ranks.
std::shared_ptr<Membership> StartJob(const std::shared_ptr<SocketMesh>& mesh, const Job& job,
                                     int rank, const Secret& secret, int epoch = 0);

}  // namespace plait::core
