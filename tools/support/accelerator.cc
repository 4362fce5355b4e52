#include "tools/support/accelerator.h"

#include <thread>

namespace plait::tools {

const plait_memory_provider* FindProvider(const std::string& backend, const std::string& chosen) {
  if (!chosen.empty()) return MemoryProviderOf(chosen);
  const void* table = nullptr;
  plait_backend_extension(backend.c_str(), PLAIT_MEMORY_PROVIDER_EXTENSION, &table);
  return static_cast<const plait_memory_provider*>(table);
}

int CountDevices(const plait_memory_provider& provider) {
  int32_t count = 0;
  Check(provider.device_count(&count));
  return count;
}

std::string DescribeDevices(const plait_memory_provider& provider) {
  const int count = CountDevices(provider);
  std::string name;
  if (count > 0 && provider.describe != nullptr) {
    Check(provider.describe(0, detail::AssignString, &name));
  }
  return std::to_string(count) + " " + provider.name + (count == 1 ? " device" : " devices") +
         (name.empty() ? "" : " (" + name + ")");
}

Accelerator::Accelerator(const plait_memory_provider* provider, int device)
    : provider_(provider), device_(device), stream_(MakeStream()), copying_stream_(MakeStream()) {}

Accelerator::Handle Accelerator::Own(void* handle, plait_status (*release)(void*)) const {
  return {handle, [select = provider_->select_device, device = device_, release](void* owned) {
            select(device);
            release(owned);
          }};
}

std::shared_ptr<std::byte[]> Accelerator::Allocate(uint64_t bytes) const {
  Select();
  void* memory = nullptr;
  Check(provider_->allocate(std::max<uint64_t>(bytes, 1), &memory));
  return {Own(memory, provider_->release), static_cast<std::byte*>(memory)};
}

Accelerator::Handle Accelerator::MakeStream() const {
  Select();
  void* stream = nullptr;
  Check(provider_->stream_create(&stream));
  return Own(stream, provider_->stream_destroy);
}

Accelerator::Handle Accelerator::Mark(void* stream) const {
  Select();
  void* event = nullptr;
  Check(provider_->event_create(&event));
  Handle owned = Own(event, provider_->event_destroy);
  Check(provider_->event_record(event, stream));
  return owned;
}

bool Accelerator::Passed(const Handle& event) const {
  Select();
  const plait_status status = provider_->event_test(event.get());
  if (status != PLAIT_PENDING) Check(status);
  return status == PLAIT_OK;
}

void Accelerator::Finish(void* stream) const {
  for (const Handle event = Mark(stream); !Passed(event);) std::this_thread::yield();
}

void Accelerator::Copy(void* to, const void* from, uint64_t bytes, void* stream) const {
  Select();
  if (bytes != 0) Check(provider_->copy(to, from, bytes, stream));
}

void Accelerator::CopyNow(void* to, const void* from, uint64_t bytes) const {
  Copy(to, from, bytes, copying_stream_.get());
  Finish(copying_stream_.get());
}

}  // namespace plait::tools
