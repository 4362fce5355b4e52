// What a group keeps for each device that its tensors are on. Thread-safe.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/mutex.hpp"
#include "plait/plait.hpp"
#include "plait/plugin.h"

namespace plait::pytorch {

inline c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

uint64_t CapabilitiesOf(const std::string& backend);

// Operations with different keys get different streams, so that none holds up another.
struct StreamKey {
  auto operator<=>(const StreamKey&) const = default;

  std::vector<int> peers;  // Of sends and receives.
  bool captured = false;   // A capture keeps a stream to itself until it ends.
  bool follows = false;    // It is for what comes after them: epilogues and futures.
};

class Device {
 public:
  // `backend` is what the group was asked for.
  Device(c10::Device device, const std::string& backend);

  const plait_memory_provider* provider() const { return provider_; }
  // As with NCCL: the backend has no tags, and its kernels block their stream until they end.
  bool blocks_streams() const { return blocks_streams_; }
  c10::Stream current_stream() const { return CurrentStream(device_); }
  bool IsCaptured(const c10::Stream& stream);
  // Whether IsCaptured has ever been true.
  bool has_graphs() const { return has_graphs_; }
  // The current stream, on a device that has no other.
  c10::Stream StreamFor(const StreamKey& key);
  c10::Event TakeEvent();
  void Recycle(c10::Event event);

 private:
  const c10::Device device_;
  const plait_memory_provider* provider_;
  bool blocks_streams_;
  std::atomic<bool> has_graphs_ = false;
  Mutex mutex_;
  std::map<StreamKey, std::optional<c10::Stream>> streams_ PLAIT_GUARDED_BY(mutex_);
  std::vector<c10::Event> events_ PLAIT_GUARDED_BY(mutex_);
};

class Devices {
 public:
  explicit Devices(std::string backend) : backend_(std::move(backend)) {}

  // Throws a plait::Error if no backend provides its memory.
  std::shared_ptr<Device> Of(c10::Device device);
  // Waits for the current stream of each device that has been used, and of `bound`.
  void Synchronize(std::optional<c10::Device> bound);
  // An event on the current stream of each device on which the group may be in a graph.
  std::vector<c10::Event> MarkReplays();

 private:
  const std::string backend_;
  Mutex mutex_;
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::shared_ptr<Device>> devices_
      PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::pytorch
