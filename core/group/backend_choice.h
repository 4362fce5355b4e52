// Chooses and opens the backend that carries a group's host memory, or only its mismatch checks.
#pragma once

#include <optional>

#include "core/group/group_config.h"
#include "core/membership/bootstrap.h"
#include "core/topology/topology.h"
#include "core/transport/transports.h"

namespace plait::core {

struct HostBackend {
  const Backend* backend;
  Options options;
  std::optional<Topology> hosts{};  // Only if the backend has two levels.
};

// Every member calls this, and all choose alike. "auto" takes the first backend that connects.
// Each transport is added to `transports` as it opens, for the caller to close even after a
// failure.
HostBackend OpenHostBackend(const GroupConfig& config, Bootstrap& bootstrap,
                            Transports& transports);

}  // namespace plait::core
