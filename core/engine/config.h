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
  // Only for "auto". Starts to open the device plugin of that name.
  std::function<std::unique_ptr<Opening>(const std::string&)> open_device{};
};

}  // namespace plait::core
