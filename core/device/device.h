// One device of a memory provider, as the core uses it. Thread-safe. Each call selects the device,
// and leaves the thread's own choice as it was.
//
// Events, streams and memory are kept for reuse until the process ends, because freeing them can
// wait for every stream of the device, and so for another rank.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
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
  // The tickets that wait in each line: a stream's, or that of the collectives.
  using LaunchOrder = std::multiset<std::pair<uintptr_t, uint64_t>>;

 public:
  enum class Place : uint8_t { kHost, kDevice };

  struct ReturnToPool {
    void operator()(void* item) const;

    Device* device;
    size_t pool;
  };
  // An event, a stream or some memory, which goes back to its pool.
  using Pooled = std::unique_ptr<void, ReturnToPool>;

  // A place in the order in which the operations of all groups are launched on this device. Those
  // on one stream keep their order. So do all collectives, since they may not fit on it together.
  class LaunchSlot {
   public:
    // The operations of a batch share a ticket.
    LaunchSlot(Device& device, uint64_t ticket, const plait_task& task);
    LaunchSlot(const LaunchSlot&) = delete;
    LaunchSlot& operator=(const LaunchSlot&) = delete;
    ~LaunchSlot();

    bool first() const;

   private:
    Device& device_;
    std::array<LaunchOrder::iterator, 2> places_;
    size_t count_ = 0;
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
  uint64_t NextTicket() { return tickets_.fetch_add(1, std::memory_order_relaxed); }

  // Host memory that the device copies quickly, or the device's own.
  Pooled TakeMemory(Place place, uint64_t bytes);
  Pooled TakeEvent();
  // One that has never been recorded.
  Pooled MakeEvent();
  Pooled TakeStream();
  void Record(const Pooled& event, void* stream) const;
  void Wait(void* stream, const Pooled& event) const;
  bool Passed(const Pooled& event) const;
  void Copy(ConstBytes from, Bytes to, void* stream) const;
  // On the task's stream. False if the provider lacks this reduction.
  bool Reduce(const plait_task& task, std::span<const void* const> inputs, Bytes output,
              uint32_t divisor, double scale) const;
  // For copies that wait for nothing but each other.
  void* StagingStream();
  // Nonzero while the stream is being captured into a graph.
  uint64_t CaptureOf(void* stream) const;
  // As the provider's capture_watch.
  void WatchCapture(void* stream, const Pooled& event, uint32_t* flag, void** node) const;

 private:
  // It has room for all that were made, so that giving one back cannot fail.
  struct Pool {
    std::vector<void*> idle;
    size_t made = 0;
  };

  // Places in `pools_`. Memory has a pool for each place and each power of two.
  static constexpr size_t kEvents = 0;
  static constexpr size_t kStreams = 1;
  static constexpr size_t kMemory = 2;

  // Null if none is idle.
  Pooled Reuse(size_t pool);
  template <typename Create>
  Pooled Make(size_t pool, Create create);
  void Check(plait_status status, const char* action) const;

  const plait_memory_provider provider_;
  const int number_;
  Mutex mutex_;
  std::atomic<uint64_t> tickets_ = 0;
  LaunchOrder launch_order_ PLAIT_GUARDED_BY(mutex_);
  std::array<Pool, kMemory + 2 * 64> pools_ PLAIT_GUARDED_BY(mutex_);
  std::optional<void*> staging_stream_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::core
