// Opens a device plugin for a group that is already running, as "auto" does on first need.
#pragma once

#include <future>
#include <string>
#include <thread>

#include "core/device/device_queue.h"
#include "core/membership/membership.h"
#include "core/registry/options.h"

namespace plait::core {

// Runs on a thread, with a membership of its own, so that the group's other operations go on. It
// has no deadline, since each operation that waits for it has one.
class LateOpening final : public Opening {
 public:
  LateOpening(const Membership& group, std::string backend, DeviceChoice choice);
  LateOpening(const LateOpening&) = delete;
  LateOpening& operator=(const LateOpening&) = delete;
  ~LateOpening() override;

  std::optional<DeviceTransport> Take() override;

 private:
  Membership membership_;
  std::future<DeviceTransport> opened_;
  std::thread thread_;
};

}  // namespace plait::core
