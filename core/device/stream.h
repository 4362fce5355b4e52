// One operation's use of a device stream: its copies, reductions and scratch, and the event that
// tells when they are over. Not thread-safe. Any function throws if the device fails.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/device/device.h"
#include "core/operation/blocks.h"
#include "plait/error.hpp"

namespace plait::core {

class DeviceStream {
 public:
  // A `staged` operation works on the core's own stream, once the task's stream has reached its
  // present end. Any other works on the task's stream.
  DeviceStream(Device& device, const plait_task& task, bool staged)
      : device_(device),
        task_(task),
        stream_(staged ? device.StagingStream() : task.stream),
        awaits_user_stream_(staged) {
    if (staged) device.Record(event_ = device.TakeEvent(), task.stream);
  }
  DeviceStream(const DeviceStream&) = delete;
  DeviceStream& operator=(const DeviceStream&) = delete;
  ~DeviceStream() {
    if (task_.capture == 0) return;
    // Every replay of the graph uses it, and nothing says when the graph is destroyed.
    for (Device::Pooled& memory : scratch_) std::ignore = memory.release();
  }

  Device& device() const { return device_; }
  // Gives a task that an algorithm made the operation's provider, device and stream.
  void SetTarget(plait_task& part) const {
    part.provider = task_.provider;
    part.stream = task_.stream;
    part.device = task_.device;
    part.capture = task_.capture;
  }
  // Valid as long as this object.
  Bytes Scratch(Device::Place place, uint64_t bytes) {
    const bool from_caller = place == Device::Place::kDevice && hooks.allocate != nullptr;
    void* const memory = from_caller
                             ? hooks.allocate(hooks_context, std::max<uint64_t>(bytes, 1))
                             : scratch_.emplace_back(device_.TakeMemory(place, bytes)).get();
    if (memory == nullptr) {
      throw Error(PLAIT_ERROR_LIMIT,
                  "the device has no room for " + std::to_string(bytes) + " bytes of scratch");
    }
    return {static_cast<std::byte*>(memory), bytes};
  }
  void Copy(ConstBytes from, Bytes to) {
    if (from.empty() || from.data() == to.data()) return;
    MarkBusy();
    device_.Copy(from, to, stream_);
  }
  // False if the provider lacks this reduction.
  bool Reduce(const plait_task& task, std::span<const void* const> inputs, Bytes output,
              uint32_t divisor, double scale) {
    MarkBusy();
    return provider_may_reduce && device_.Reduce(task, inputs, output, divisor, scale);
  }
  // Makes Drained wait for all that is on the stream now.
  // In a capture nothing runs, so there is nothing to wait for.
  void MarkBusy() {
    if (task_.capture != 0) return;
    // Taken before a copy begins, so that none can be running with no event to wait for.
    if (!event_) event_ = device_.TakeEvent();
    needs_event_ = true;
  }
  // Whether a staged operation may touch its buffers.
  bool Ready() { return Passed(awaits_user_stream_); }
  // Whether all copies and reductions so far are over.
  bool Drained() {
    if (std::exchange(needs_event_, false)) {
      device_.Record(event_, stream_);
      awaits_copies_ = true;
    }
    return Passed(awaits_copies_);
  }

  // False if the provider is older than the operation's type or reduction.
  bool provider_may_reduce = true;
  // The caller's, in an operation on a device plugin.
  plait_op_hooks hooks{};
  void* hooks_context = nullptr;

 private:
  // An event whose test has thrown is not waited for again.
  bool Passed(bool& awaited) {
    if (std::exchange(awaited, false)) awaited = !device_.Passed(event_);
    return !awaited;
  }

  Device& device_;
  const plait_task& task_;
  void* stream_;
  // Marks the user's stream until Ready, and then this operation's own copies.
  Device::Pooled event_;
  bool awaits_user_stream_;
  bool awaits_copies_ = false;
  bool needs_event_ = false;
  std::vector<Device::Pooled> scratch_;
};

}  // namespace plait::core
