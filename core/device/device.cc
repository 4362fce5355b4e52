#include "core/device/device.h"

#include <bit>
#include <cstdlib>
#include <map>

#include "core/abi/guard.h"
#include "core/abi/sized.h"
#include "core/operation/traits.h"
#include "core/os/per_process.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

struct Devices {
  Mutex mutex;
  std::map<std::pair<const plait_memory_provider*, int>, Device> all PLAIT_GUARDED_BY(mutex);
};

plait_memory_provider ReadProvider(const plait_memory_provider* given) {
  const auto provider = ReadSized(given, "plait_memory_provider", UnknownFields::kIgnore);
  NotNull(provider.name, "the provider's name");
  NotNull(provider.device_count, "the provider's device_count");
  NotNull(provider.selected_device, "the provider's selected_device");
  NotNull(provider.select_device, "the provider's select_device");
  NotNull(provider.allocate, "the provider's allocate");
  NotNull(provider.copy, "the provider's copy");
  NotNull(provider.stream_create, "the provider's stream_create");
  NotNull(provider.event_create, "the provider's event_create");
  NotNull(provider.event_record, "the provider's event_record");
  NotNull(provider.event_test, "the provider's event_test");
  return provider;
}

int CountDevices(const plait_memory_provider& provider) {
  int32_t count = 0;
  if (provider.device_count(&count) != PLAIT_OK) {
    Fail(PLAIT_ERROR_UNAVAILABLE, "cannot count the ", provider.name, " devices: ", LastError());
  }
  return count;
}

}  // namespace

int DeviceChoice::Resolve(const plait_memory_provider* provider) const {
  const plait_memory_provider table = ReadProvider(provider);
  const int count = CountDevices(table);
  // A launcher that gives each rank its own device may hide the others.
  const int number = given.value_or(count == 1 ? 0 : local_rank);
  if (number >= count) {
    Fail(PLAIT_ERROR_INVALID, given ? "the option device is " : "the local rank is ", number,
         ", but there are ", count, " ", table.name,
         " devices; start fewer ranks on this host, or set the option device");
  }
  return number;
}

Device& Device::Of(const plait_memory_provider* provider, int number) {
  Devices& devices = PerProcess<Devices>();
  const MutexLock lock(devices.mutex);
  if (const auto known = devices.all.find({provider, number}); known != devices.all.end()) {
    return known->second;
  }
  const plait_memory_provider table = ReadProvider(provider);
  if (const int count = CountDevices(table); number < 0 || number >= count) {
    Fail(PLAIT_ERROR_INVALID, "device ", number, " is out of range; there are ", count, " ",
         table.name, " devices");
  }
  return devices.all.try_emplace({provider, number}, table, number).first->second;
}

Device::LaunchSlot::LaunchSlot(Device& device, uint64_t ticket, const plait_task& task)
    : device_(device) {
  constexpr uintptr_t kCollectives = UINTPTR_MAX;
  LaunchOrder own{{reinterpret_cast<uintptr_t>(task.stream), ticket}};
  if (IsCollective(task.kind)) own.emplace(kCollectives, ticket);
  const MutexLock lock(device.mutex_);
  while (!own.empty()) places_[count_++] = device.launch_order_.insert(own.extract(own.begin()));
}

Device::LaunchSlot::~LaunchSlot() {
  const MutexLock lock(device_.mutex_);
  for (const auto place : std::span(places_).first(count_)) device_.launch_order_.erase(place);
}

bool Device::LaunchSlot::first() const {
  const MutexLock lock(device_.mutex_);
  for (const auto place : std::span(places_).first(count_)) {
    if (*device_.launch_order_.lower_bound({place->first, 0}) != *place) return false;
  }
  return true;
}

Device::Selection::Selection(const Device& device) : device_(device) {
  device.Check(device.provider_.selected_device(&before_), "tell which is selected");
  if (before_ == device.number_) return;
  device.Check(device.provider_.select_device(device.number_), "be selected");
}

Device::Selection::~Selection() {
  if (before_ >= 0 && before_ != device_.number_) device_.provider_.select_device(before_);
}

void Device::Check(plait_status status, const char* action) const {
  if (status == PLAIT_OK) return;
  Fail(KnownFailure(status), provider_.name, " device ", number_, " cannot ", action, ": ",
       LastError());
}

void Device::ReturnToPool::operator()(void* item) const {
  const MutexLock lock(device->mutex_);
  device->pools_[pool].idle.push_back(item);
}

Device::Pooled Device::Reuse(size_t pool) {
  const MutexLock lock(mutex_);
  std::vector<void*>& idle = pools_[pool].idle;
  if (idle.empty()) return {};
  void* const item = idle.back();
  idle.pop_back();
  return {item, {this, pool}};
}

template <typename Create>
Device::Pooled Device::Make(size_t pool, Create create) {
  {
    const MutexLock lock(mutex_);
    pools_[pool].idle.reserve(std::bit_ceil(++pools_[pool].made));
  }
  const Selection selection(*this);
  void* item = nullptr;
  create(item);
  return {item, {this, pool}};
}

Device::Pooled Device::TakeMemory(Place place, uint64_t bytes) {
  bytes = std::bit_ceil(std::max(bytes, kMinPooledBytes));
  const size_t pool = kMemory + 64 * static_cast<size_t>(place) + std::countr_zero(bytes);
  if (Pooled memory = Reuse(pool)) return memory;
  return Make(pool, [&](void*& memory) {
    if (place == Place::kDevice) {
      Check(provider_.allocate(bytes, &memory), "allocate scratch memory");
    } else if (provider_.allocate_host != nullptr) {
      Check(provider_.allocate_host(bytes, &memory), "allocate host memory");
    } else {
      memory = std::aligned_alloc(kMinPooledBytes, bytes);
    }
    if (memory == nullptr) throw std::bad_alloc();
  });
}

Device::Pooled Device::TakeEvent() {
  if (Pooled event = Reuse(kEvents)) return event;
  return MakeEvent();
}

Device::Pooled Device::MakeEvent() {
  return Make(kEvents, [&](void*& made) { Check(provider_.event_create(&made), "make an event"); });
}

Device::Pooled Device::TakeStream() {
  if (Pooled stream = Reuse(kStreams)) return stream;
  return Make(kStreams,
              [&](void*& made) { Check(provider_.stream_create(&made), "make a stream"); });
}

void Device::Wait(void* stream, const Pooled& event) const {
  const Selection selection(*this);
  Check(NotNull(provider_.stream_wait, "the provider's stream_wait")(stream, event.get()),
        "order two streams");
}

uint64_t Device::CaptureOf(void* stream) const {
  if (provider_.stream_capture == nullptr) return 0;
  const Selection selection(*this);
  uint64_t capture = 0;
  Check(provider_.stream_capture(stream, &capture), "tell whether the stream is being captured");
  return capture;
}

void Device::WatchCapture(void* stream, const Pooled& event, uint32_t* flag, void** node) const {
  const Selection selection(*this);
  Check(provider_.capture_watch(stream, event.get(), flag, node), "add a node to the graph");
}

void Device::Record(const Pooled& event, void* stream) const {
  const Selection selection(*this);
  Check(provider_.event_record(event.get(), stream), "record an event on the stream");
}

bool Device::Passed(const Pooled& event) const {
  const Selection selection(*this);
  const plait_status status = provider_.event_test(event.get());
  if (status != PLAIT_PENDING) Check(status, "finish the work on a stream");
  return status == PLAIT_OK;
}

void Device::Copy(ConstBytes from, Bytes to, void* stream) const {
  const Selection selection(*this);
  Check(provider_.copy(to.data(), from.data(), from.size(), stream), "copy");
}

bool Device::Reduce(const plait_task& task, std::span<const void* const> inputs, Bytes output,
                    uint32_t divisor, double scale) const {
  if (provider_.reduce == nullptr) return false;
  const Selection selection(*this);
  const plait_status status =
      provider_.reduce(task.type, task.reduction, inputs.data(), inputs.size(), output.data(),
                       output.size() / task.element_bytes, divisor, scale, task.stream);
  if (status != PLAIT_ERROR_UNSUPPORTED) Check(status, "reduce");
  return status == PLAIT_OK;
}

void* Device::StagingStream() {
  const MutexLock lock(mutex_);
  if (staging_stream_) return *staging_stream_;
  const Selection selection(*this);
  void* stream = nullptr;
  Check(provider_.stream_create(&stream), "make a stream");
  return staging_stream_.emplace(stream);
}

}  // namespace plait::core
