// For unit tests: a simulated device that does everything at once, in this thread. Its addresses
// are the host's with a high bit set, so any other access to them faults.
#pragma once

#include <cstdlib>
#include <cstring>
#include <vector>

#include "core/device/device.h"
#include "core/kernels/kernels.h"

namespace plait::core {

struct TestDevice {
  static constexpr uintptr_t kBit = uintptr_t{1} << 55;

  // NOLINTBEGIN(performance-no-int-to-ptr)
  template <typename T>
  static T* ToDevice(T* host) {
    return host == nullptr ? nullptr
                           : reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(host) | kBit);
  }
  template <typename T>
  static T* ToHost(T* pointer) {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) & ~kBit);
  }
  // NOLINTEND(performance-no-int-to-ptr)

  static Device& Get() { return Device::Of(&provider(), 0); }

  static const plait_memory_provider& provider() {
    static constexpr plait_memory_provider kProvider{
        .struct_size = sizeof(plait_memory_provider),
        .name = "test",
        .device_count = [](int32_t* count) -> plait_status { return *count = 1, PLAIT_OK; },
        .selected_device = [](int32_t* device) -> plait_status { return *device = 0, PLAIT_OK; },
        .select_device = [](int32_t) -> plait_status { return PLAIT_OK; },
        .allocate = [](uint64_t bytes, void** memory) -> plait_status {
          *memory = ToDevice(allocations.emplace_back(bytes).data());
          return PLAIT_OK;
        },
        .copy = [](void* to, const void* from, uint64_t bytes, void*) -> plait_status {
          std::memmove(ToHost(to), ToHost(from), bytes);
          return PLAIT_OK;
        },
        .stream_create = [](void**) -> plait_status { return PLAIT_OK; },
        .event_create = [](void** event) -> plait_status { return *event = &stream, PLAIT_OK; },
        .event_record = [](void*, void*) -> plait_status { return PLAIT_OK; },
        .event_test = [](void*) { return stream; },
        .reduce = Reduce,
    };
    return kProvider;
  }

  // What testing any event gives.
  static inline plait_status stream = PLAIT_OK;
  static inline bool has_reductions = true;
  static inline int reductions = 0;

 private:
  static plait_status Reduce(plait_type type, plait_reduction reduction, const void* const* inputs,
                             uint32_t input_count, void* output, uint64_t count, uint32_t divisor,
                             double scale, void* /*stream*/) {
    if (!has_reductions) return PLAIT_ERROR_UNSUPPORTED;
    ++reductions;
    std::vector<const void*> from(inputs, inputs + input_count);
    for (const void*& input : from) input = ToHost(input);
    void* const to = ToHost(output);
    FindKernel(type, reduction)(from.data(), input_count, &to, 1, count, divisor, scale);
    return PLAIT_OK;
  }

  static inline std::vector<std::vector<char>> allocations;
};

}  // namespace plait::core
