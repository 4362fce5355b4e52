#include "core/device/replay_monitor.h"

#include <algorithm>
#include <atomic>
#include <tuple>

#include "core/abi/guard.h"
#include "core/settings/settings.h"

namespace plait::core {

// The graphs may outlive the group.
ReplayMonitor::~ReplayMonitor() {
  std::ignore = flag_.release();
  for (Device::Pooled& event : events_) std::ignore = event.release();
}

void ReplayMonitor::Add(Device& device, const plait_task& task) {
  if (!flag_) {
    flag_ = device.TakeMemory(Device::Place::kHost, sizeof(uint32_t));
    *static_cast<uint32_t*>(flag_.get()) = 0;
  }
  device_ = &device;
  if (task.capture != capture_) {
    // Not from the pool, where it may have been recorded in a capture, and could not be tested.
    if (events_.size() < kMaxReplayEvents) events_.push_back(device.MakeEvent());
    capture_ = task.capture;
    node_ = nullptr;
    ++graphs_;
  }
  device.WatchCapture(task.stream, events_[(graphs_ - 1) % kMaxReplayEvents],
                      static_cast<uint32_t*>(flag_.get()), &node_);
}

bool ReplayMonitor::IsRunning() const {
  bool running = false;
  // A device that has failed runs nothing, and tells the application so itself.
  Guard([&] {
    running =
        std::ranges::any_of(events_, [&](const auto& each) { return !device_->Passed(each); });
  });
  return running;
}

Replays ReplayMonitor::Look(Time now) {
  const bool running = IsRunning();
  const bool any_ended = std::atomic_ref(*static_cast<uint32_t*>(flag_.get())).exchange(0) != 0;
  if (!running) {
    stalled_since_.reset();
  } else if (any_ended || !stalled_since_) {
    stalled_since_ = now;
  }
  return {running || any_ended, stalled_since_};
}

}  // namespace plait::core
