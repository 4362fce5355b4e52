#include "testing/devices/hardware.h"

#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace plait::simulated {

struct Stream {
  int device;
  std::mutex mutex{};
  std::condition_variable changed{};
  std::deque<std::function<void()>> kernels{};  // An empty one ends the thread.
};

struct Event {
  int device;
  mutable std::mutex mutex{};
  std::shared_future<void> passed{};  // Invalid until it is recorded.
};

namespace {

constexpr int kPinned = -1;
constexpr uint64_t kMostBytes = uint64_t{16} << 30;  // In one allocation.

struct Allocation {
  uint64_t bytes;
  int device;
  std::byte* contents;
};

struct Machine {
  std::mutex mutex;
  std::map<const std::byte*, Allocation> allocations;
  std::map<Stream*, std::shared_ptr<Stream>> streams;
  std::map<int, Stream*> default_streams;
  uint64_t bytes_left = UINT64_MAX / 2;
  std::atomic<bool> broken = false;
};

Machine& TheMachine() {
  static auto* const machine = new Machine;
  return *machine;
}

int RequireDevice() {
  if (SelectedDevice() < 0) RuleBroken("a thread selects a device before it uses one");
  return SelectedDevice();
}

void Serve(const std::shared_ptr<Stream>& stream) {
  for (;;) {
    std::unique_lock lock(stream->mutex);
    stream->changed.wait(lock, [&] { return !stream->kernels.empty(); });
    const std::function<void()> kernel = std::move(stream->kernels.front());
    stream->kernels.pop_front();
    lock.unlock();
    if (!kernel) return;
    kernel();
  }
}

Stream* StartStream(Machine& machine) {
  const std::shared_ptr<Stream> stream(new Stream{RequireDevice()});
  machine.streams[stream.get()] = stream;
  std::thread(Serve, stream).detach();
  return stream.get();
}

std::shared_ptr<Stream> Find(Stream* stream) {
  Machine& machine = TheMachine();
  const std::lock_guard lock(machine.mutex);
  if (stream == nullptr) {
    Stream*& fallback = machine.default_streams[RequireDevice()];
    if (fallback == nullptr) fallback = StartStream(machine);
    stream = fallback;
  }
  const auto found = machine.streams.find(stream);
  if (found == machine.streams.end()) RuleBroken("a stream is used only while it exists");
  if (stream->device != RequireDevice()) RuleBroken("a stream is used with its device selected");
  return found->second;
}

void Push(Stream& stream, std::function<void()> kernel) {
  {
    const std::lock_guard lock(stream.mutex);
    stream.kernels.push_back(std::move(kernel));
  }
  stream.changed.notify_one();
}

std::shared_future<void> Mark(Stream& stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  std::shared_future<void> passed = reached->get_future();
  Push(stream, [reached] { reached->set_value(); });
  return passed;
}

// Finds the allocation at an address. One of zero bytes stands for ordinary host memory.
Allocation Locate(const void* memory, uint64_t bytes) {
  Machine& machine = TheMachine();
  const auto* const address = static_cast<const std::byte*>(memory);
  const std::lock_guard lock(machine.mutex);
  auto found = machine.allocations.upper_bound(address);
  if (found == machine.allocations.begin()) return {};
  const auto& [start, allocation] = *--found;
  const uint64_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
  if (offset >= allocation.bytes) return {};
  if (bytes > allocation.bytes - offset) RuleBroken("an access stays within its allocation");
  return {bytes, allocation.device, allocation.contents + offset};
}

void* Add(uint64_t bytes, int device) {
  if (bytes == 0 || bytes > kMostBytes) return nullptr;
  if (device != kPinned) {
    const std::lock_guard lock(TheMachine().mutex);
    if (bytes > TheMachine().bytes_left) return nullptr;
    TheMachine().bytes_left -= bytes;
  }
  auto* const contents =
      static_cast<std::byte*>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  void* const address =
      device == kPinned
          ? contents
          : mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (contents == nullptr || address == MAP_FAILED) RuleBroken("the host has room to simulate it");
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().allocations[static_cast<std::byte*>(address)] = {bytes, device, contents};
  return address;
}

}  // namespace

void RuleBroken(const std::string& rule) {
  std::fprintf(stderr, "simulated device: this rule was broken: %s\n", rule.c_str());
  std::abort();
}

int DeviceCount() {
  const char* const given = std::getenv("SIMULATED_DEVICES");
  return given != nullptr ? static_cast<int>(std::strtol(given, nullptr, 10)) : 8;
}

int& SelectedDevice() {
  thread_local int device = -1;
  return device;
}

void* Allocate(uint64_t bytes) { return Add(bytes, RequireDevice()); }

void* AllocatePinned(uint64_t bytes) {
  RequireDevice();
  return Add(bytes, kPinned);
}

void Release(void* memory) {
  if (memory == nullptr) return;
  Machine& machine = TheMachine();
  std::unique_lock lock(machine.mutex);
  std::vector<std::shared_future<void>> marks;
  for (const auto& [handle, stream] : machine.streams) {
    if (stream->device == RequireDevice()) marks.push_back(Mark(*stream));
  }
  lock.unlock();
  for (const std::shared_future<void>& mark : marks) mark.wait();
  lock.lock();
  const auto node = machine.allocations.extract(static_cast<std::byte*>(memory));
  if (node.empty()) RuleBroken("only an allocation is freed, and once");
  std::free(node.mapped().contents);
  if (node.mapped().device == kPinned) return;
  munmap(memory, node.mapped().bytes);
  machine.bytes_left += node.mapped().bytes;
}

std::byte* Reach(const void* memory, uint64_t bytes, int device) {
  if (bytes == 0) return nullptr;
  const Allocation found = Locate(memory, bytes);
  if (found.bytes == 0 || found.device != device) RuleBroken("a kernel uses its device's memory");
  return found.contents;
}

uint64_t PinnedBytes() {
  const std::lock_guard lock(TheMachine().mutex);
  uint64_t bytes = 0;
  for (const auto& [start, each] : TheMachine().allocations) {
    bytes += each.device == kPinned ? each.bytes : 0;
  }
  return bytes;
}

void LeaveDeviceBytes(uint64_t bytes) {
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().bytes_left = bytes;
}

Stream* CreateStream() {
  const std::lock_guard lock(TheMachine().mutex);
  return StartStream(TheMachine());
}

void DestroyStream(Stream* stream) {
  const std::shared_ptr<Stream> found = Find(stream);
  const std::lock_guard lock(TheMachine().mutex);
  TheMachine().streams.erase(stream);
  Push(*found, nullptr);
}

void Launch(Stream* stream, std::function<void()> kernel) {
  Push(*Find(stream), std::move(kernel));
}

void Copy(void* to, const void* from, uint64_t bytes, Stream* stream) {
  if (bytes == 0) return;
  const Allocation target = Locate(to, bytes);
  const Allocation source = Locate(from, bytes);
  if (target.bytes != 0) to = target.contents;
  if (source.bytes != 0) from = source.contents;
  const std::shared_ptr<Stream> found = Find(stream);
  Push(*found, [=] { std::memcpy(to, from, bytes); });
  if (target.bytes == 0 || source.bytes == 0) Mark(*found).wait();
}

Event* CreateEvent() { return new Event{RequireDevice()}; }

void DestroyEvent(Event* event) { delete event; }

void Record(Event* event, Stream* stream) {
  if (event->device != RequireDevice()) RuleBroken("an event is recorded on its own device");
  const std::shared_future<void> passed = Mark(*Find(stream));
  const std::lock_guard lock(event->mutex);
  event->passed = passed;
}

bool Passed(const Event* event) {
  const std::lock_guard lock(event->mutex);
  return !event->passed.valid() ||
         event->passed.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void StreamWait(Stream* stream, const Event* event) {
  const std::lock_guard lock(event->mutex);
  if (event->passed.valid()) Launch(stream, [passed = event->passed] { passed.wait(); });
}

void BreakDevices() { TheMachine().broken = true; }
bool DevicesBroken() { return TheMachine().broken; }

}  // namespace plait::simulated
