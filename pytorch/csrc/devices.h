// Chooses the memory provider and the stream for a group's calls on device tensors. Thread-safe.
#pragma once

#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <string>

#include "ddp/libtorch/tensors.h"
#include "plait/mutex.hpp"
#include "plait/plait.hpp"

namespace plait::pytorch {

inline c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline uint64_t CapabilitiesOf(const std::string& backend) {
  plait_backend_info info{sizeof(plait_backend_info)};
  Check(plait_backend_describe(backend.c_str(), &info));
  return info.capabilities;
}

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
  Placement Place(c10::Device device, bool async) {
    const MutexLock lock(mutex_);
    const std::pair key(device.type(), device.index());
    if (!states_.contains(key)) states_.emplace(key, Find(device));
    const DeviceState& state = states_.at(key);
    const c10::Stream current = CurrentStream(device);
    return {state.provider, async ? state.own_stream.value_or(current) : current,
            state.blocks_stream};
  }

  // Waits for the current stream of each device that was placed on, and of `bound`.
  void Synchronize(std::optional<c10::Device> bound) {
    std::vector<c10::Device> devices;
    if (bound && !bound->is_cpu()) devices.push_back(*bound);
    MutexLock lock(mutex_);
    for (const auto& [key, state] : states_) devices.emplace_back(key.first, key.second);
    lock.unlock();
    for (const c10::Device device : devices) CurrentStream(device).synchronize();
  }

 private:
  struct DeviceState {
    const plait_memory_provider* provider;
    bool blocks_stream;
    std::optional<c10::Stream> own_stream;
  };

  DeviceState Find(c10::Device device) const {
    const auto [name, provider] = libtorch::detail::FindProvider(device, backend_);
    plait_backend_info asked{sizeof(plait_backend_info)};
    Check(plait_backend_describe(backend_.c_str(), &asked));
    const bool runs_on_it = name == backend_ || std::string_view(asked.name) == "auto";
    const uint64_t style =
        CapabilitiesOf(name) & (PLAIT_CAPABILITY_ON_DEVICE | PLAIT_CAPABILITY_TAGGED);
    DeviceState state{provider, runs_on_it && style == PLAIT_CAPABILITY_ON_DEVICE};
    try {
      state.own_stream = c10::impl::VirtualGuardImpl(device.type()).getNewStream(device);
    } catch (const c10::Error&) {
      state.own_stream.reset();  // A device with one stream.
    }
    return state;
  }

  std::string backend_;
  Mutex mutex_;
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, DeviceState> states_
      PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::pytorch
