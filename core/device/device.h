// One device of a memory provider, as the core uses it. Thread-safe. Each call selects the device,
// and leaves the thread's own choice as it was.
//
// Events and memory are kept for reuse until the process ends, because freeing them can wait for
// every stream of the device, and so for another rank.
#pragma once

#include <array>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/operation/blocks.h"
#include "plait/mutex.hpp"
#include "plait/plugin.h"

namespace plait::core {

// Which device a group is bound to.
struct DeviceChoice {
  // Throws if the provider has no such device.
  int Resolve(const plait_memory_provider* provider) const;

  std::optional<int> given;
  int local_rank;
};

class Device {
 public:
  enum class Place : uint8_t { kHost, kDevice };

  struct ReturnToPool {
    void operator()(void* item) const;

    Device* device;
    size_t pool;
  };
  // An event or some memory, which goes back to its pool.
  using Pooled = std::unique_ptr<void, ReturnToPool>;

  // A place in the order in which the operations of all groups are launched on this device.
  class LaunchSlot {
   public:
    explicit LaunchSlot(Device& device);
    LaunchSlot(const LaunchSlot&) = delete;
    LaunchSlot& operator=(const LaunchSlot&) = delete;
    ~LaunchSlot();

    bool first() const;

   private:
    Device& device_;
    std::list<const LaunchSlot*>::iterator place_;
  };

  // Selects the device for this thread while it lives.
  class Selection {
   public:
    explicit Selection(const Device& device);
    Selection(const Selection&) = delete;
    Selection& operator=(const Selection&) = delete;
    ~Selection();

   private:
    const Device& device_;
    int32_t before_ = -1;
  };

  // Throws if the provider is malformed, or has no such device.
  static Device& Of(const plait_memory_provider* provider, int number);
  Device(const plait_memory_provider& provider, int number)
      : provider_(provider), number_(number) {}

  int number() const { return number_; }

  // Host memory that the device copies quickly, or the device's own.
  Pooled TakeMemory(Place place, uint64_t bytes);
  Pooled TakeEvent();
  void Record(const Pooled& event, void* stream) const;
  bool Passed(const Pooled& event) const;
  void Copy(ConstBytes from, Bytes to, void* stream) const;
  // On the task's stream. False if the provider lacks this reduction.
  bool Reduce(const plait_task& task, std::span<const void* const> inputs, Bytes output,
              uint32_t divisor, double scale) const;
  // For copies that wait for nothing but each other.
  void* StagingStream();

 private:
  template <typename Make>
  Pooled Take(size_t pool, Make make);
  void Check(plait_status status, const char* action) const;

  const plait_memory_provider provider_;
  const int number_;
  Mutex mutex_;
  std::list<const LaunchSlot*> launch_order_ PLAIT_GUARDED_BY(mutex_);
  // The events, and then the memory of each place by the logarithm of its size.
  std::array<std::vector<void*>, 1 + 2 * 64> pools_ PLAIT_GUARDED_BY(mutex_);
  std::optional<void*> staging_stream_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::core
