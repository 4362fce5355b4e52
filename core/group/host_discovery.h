// Finds out which members of a group could share memory.
#pragma once

#include "core/membership/membership.h"
#include "core/topology/topology.h"

namespace plait::core {

// Every member calls this. Two ranks share a host if one can attach to the other as shm does: by a
// Unix socket in the same network namespace, as the same user. Host names play no part.
Topology DiscoverHosts(Membership& membership, const Deadline& deadline);

}  // namespace plait::core
