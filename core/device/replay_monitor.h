// Finds out when a graph with a group's operations is stuck in a replay, of which the core is not
// told. Not thread-safe.
//
// Each graph gets a node behind the group's last operation. It records an event, which is thus
// pending during a replay, and sets a flag, which tells one long replay from many in a row.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/device/device.h"
#include "core/os/clock.h"

namespace plait::core {

struct Replays {
  bool any;                           // One is running, or has ended since the last look.
  std::optional<Time> stalled_since;  // One has been running, and none has ended.
};

class ReplayMonitor {
 public:
  ReplayMonitor() = default;
  ReplayMonitor(const ReplayMonitor&) = delete;
  ReplayMonitor& operator=(const ReplayMonitor&) = delete;
  ~ReplayMonitor();

  // For a captured operation that is on its stream.
  void Add(Device& device, const plait_task& task);
  bool has_graphs() const { return device_ != nullptr; }
  bool IsRunning() const;
  Replays Look(Time now);

 private:
  Device* device_ = nullptr;
  Device::Pooled flag_;
  std::vector<Device::Pooled> events_;
  uint64_t graphs_ = 0;
  uint64_t capture_ = 0;  // The latest, whose node this is.
  void* node_ = nullptr;
  std::optional<Time> stalled_since_;
};

}  // namespace plait::core
