#include "core/device/stream.h"

#include <utility>

namespace plait::core {

DeviceStream::DeviceStream(Device& device, const plait_task& task, bool staged)
    : device_(device),
      task_(task),
      stream_(staged ? device.StagingStream() : task.stream),
      event_(device.TakeEvent()),
      awaits_user_stream_(staged) {
  if (staged) device.Record(event_, task.stream);
}

void DeviceStream::SetTarget(plait_task& part) const {
  part.provider = task_.provider;
  part.stream = task_.stream;
  part.device = task_.device;
}

Bytes DeviceStream::Scratch(Device::Place place, uint64_t bytes) {
  return {static_cast<std::byte*>(scratch_.emplace_back(device_.TakeMemory(place, bytes)).get()),
          bytes};
}

void DeviceStream::Copy(ConstBytes from, Bytes to) {
  if (from.empty() || from.data() == to.data()) return;
  MarkBusy();
  device_.Copy(from, to, stream_);
}

bool DeviceStream::Reduce(const plait_task& task, std::span<const void* const> inputs, Bytes output,
                          uint32_t divisor, double scale) {
  MarkBusy();
  return provider_may_reduce && device_.Reduce(task, inputs, output, divisor, scale);
}

bool DeviceStream::Drained() {
  if (std::exchange(needs_event_, false)) {
    device_.Record(event_, stream_);
    awaits_copies_ = true;
  }
  return Passed(awaits_copies_);
}

// An event whose test has thrown is not waited for again.
bool DeviceStream::Passed(bool& awaited) {
  if (std::exchange(awaited, false)) awaited = !device_.Passed(event_);
  return !awaited;
}

}  // namespace plait::core
