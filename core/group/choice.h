// Chooses and opens the backend that carries a group's host memory, or only its checks.
#pragma once

#include <optional>

#include "core/group/group_config.h"

namespace plait::core {

struct HostPart {
  const Backend* backend;
  Options options;
  std::optional<Topology> hosts{};  // Only if the backend has two levels.
};

// Every member calls this, and all choose alike. "auto" takes the first backend that connects.
// `transports` gets each one as it opens, for the caller to close even after a failure.
HostPart OpenHostPart(const GroupConfig& blueprint, Membership& membership,
                      const Deadline& deadline, Transports& transports);

}  // namespace plait::core
