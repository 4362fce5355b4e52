#include "ddp/memory.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "ddp/fork_copies.h"
#include "plait/plait.hpp"

namespace plait::ddp {
namespace {

constexpr uint64_t kZeroBytes = 1 << 20;

class DeviceGuard {
 public:
  DeviceGuard(const plait_memory_provider* provider, int32_t device) : provider_(provider) {
    provider->selected_device(&before_);
    status_ = provider->select_device(device);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (before_ >= 0) provider_->select_device(before_);
  }

  const plait_memory_provider* operator->() const {
    Check(status_);
    return provider_;
  }

 private:
  const plait_memory_provider* provider_;
  int32_t before_ = -1;
  plait_status status_;
};

}  // namespace

Memory::Memory(const Options& options)
    : provider_(options.provider),
      device_(provider_ != nullptr ? options.device : 0),
      copy_on_fork_(options.copy_on_fork),
      allocate_(options.allocate) {
  if (provider_ == nullptr) return;
  const DeviceGuard selected(provider_, device_);
  void* handle = nullptr;
  Check(selected->stream_create(&handle));
  stream_ = Own(handle, provider_->stream_destroy);
  Check(selected->event_create(&handle));
  event_ = Own(handle, provider_->event_destroy);
  zeros_ = Allocate(kZeroBytes);
  const std::vector<std::byte> zeros(kZeroBytes);
  Copy(zeros_.get(), zeros.data(), kZeroBytes, own_stream());
  Synchronize(own_stream());
}

std::shared_ptr<void> Memory::Own(void* handle, plait_status (*release)(void*)) const {
  return {handle, [provider = provider_, device = device_, release](void* owned) {
            const DeviceGuard selected(provider, device);
            release(owned);
          }};
}

std::shared_ptr<void> Memory::Allocate(uint64_t bytes) const {
  bytes = std::max<uint64_t>(bytes, 1);
  void* memory = nullptr;
  if (provider_ == nullptr) {
    Check(plait_alloc(bytes, &memory));
    const std::shared_ptr<void> owned(memory, plait_free);
    return copy_on_fork_ ? CopyOnFork(owned, bytes) : owned;
  }
  if (allocate_) return allocate_(bytes);
  Check(DeviceGuard(provider_, device_)->allocate(bytes, &memory));
  return Own(memory, provider_->release);
}

void Memory::Copy(void* to, const void* from, uint64_t bytes, void* stream) const {
  if (bytes == 0) return;
  if (provider_ == nullptr) {
    std::memcpy(to, from, bytes);
  } else {
    Check(DeviceGuard(provider_, device_)->copy(to, from, bytes, stream));
  }
}

void Memory::Zero(void* to, uint64_t bytes, void* stream) const {
  if (provider_ == nullptr) {
    std::memset(to, 0, bytes);
    return;
  }
  for (uint64_t done = 0; done < bytes; done += kZeroBytes) {
    Copy(static_cast<std::byte*>(to) + done, zeros_.get(), std::min(kZeroBytes, bytes - done),
         stream);
  }
}

void Memory::WaitStream(void* stream, void* earlier) const {
  if (provider_ == nullptr || stream == earlier) return;
  const DeviceGuard selected(provider_, device_);
  Check(selected->event_record(event_.get(), earlier));
  Check(selected->stream_wait(stream, event_.get()));
}

void Memory::Synchronize(void* stream) const {
  if (provider_ == nullptr) return;
  const DeviceGuard selected(provider_, device_);
  plait_status status = selected->event_record(event_.get(), stream);
  Check(status);
  while ((status = selected->event_test(event_.get())) == PLAIT_PENDING) std::this_thread::yield();
  Check(status);
}

std::byte* ScratchBuffer::Reserve(const Memory& memory, uint64_t bytes) {
  if (bytes > bytes_) {
    const uint64_t ample = std::max(bytes, 2 * bytes_);
    data_ = memory.Allocate(ample);
    bytes_ = ample;
  }
  return static_cast<std::byte*>(data_.get());
}

}  // namespace plait::ddp
