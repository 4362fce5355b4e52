// Chooses the memory provider and the stream for a group's calls on device tensors. Thread-safe.
#pragma once

#include <c10/core/Stream.h>

#include <map>
#include <string>

#include "plait/mutex.hpp"
#include "plait/plait.hpp"

namespace plait::pytorch {

struct Placement {
  const plait_memory_provider* provider;
  c10::Stream stream;
  // As with NCCL: the backend enqueues kernels at once, and they block the stream until they end.
  bool blocks_stream;
};

class Devices {
 public:
  // `backend` is what the group was asked for.
  explicit Devices(std::string backend) : backend_(std::move(backend)) {}

  // An asynchronous call gets the group's own stream, and any other the current stream.
  Placement Place(c10::Device device, bool async);
  // Waits for the current stream of each device that was placed on, and of `bound`.
  void Synchronize(std::optional<c10::Device> bound);

 private:
  struct DeviceState {
    const plait_memory_provider* provider;
    bool blocks_stream;
    std::optional<c10::Stream> own_stream;
  };

  DeviceState Find(c10::Device device) const;

  std::string backend_;
  Mutex mutex_;
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, DeviceState> states_
      PLAIT_GUARDED_BY(mutex_);
};

c10::Stream CurrentStream(c10::Device device);
uint64_t CapabilitiesOf(const std::string& backend);

}  // namespace plait::pytorch
