// What an engine is told about its group.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/device/device_queue.h"
#include "core/executor/team.h"

namespace plait::core {

struct EngineConfig {
  std::string name;
  Tuning tuning;
  uint64_t timeout_ms;
  std::chrono::microseconds spin;
  std::optional<Topology> hosts{};  // Only if the backend has two levels.
  bool strict_check;
  DeviceChoice device;
  bool finds_device_backend;  // "auto": device memory goes to the plugin that provides it.
  bool follows_first_device;  // The first operation's device overrides `device`.
  // Starts to open the device plugin of that name: for this rank and a peer, or else for the group.
  std::function<std::unique_ptr<Opening>(const std::string&, const DeviceChoice&,
                                         std::optional<int> peer)>
      open_device{};
};

}  // namespace plait::core
