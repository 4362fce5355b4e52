// Finds out which members of a group could share memory, and where each runs within its host.
#pragma once

#include "core/membership/bootstrap.h"
#include "core/topology/topology.h"

namespace plait::core {

// Every member calls this. Two ranks share a host if one can attach to the other as shm does: by a
// Unix socket in the same network namespace, as the same user. Host names play no part. A rank's
// Locality costs milliseconds, so it is unknown unless that rank passes `with_locality`.
Topology DiscoverTopology(Bootstrap& bootstrap, bool with_locality);

}  // namespace plait::core
