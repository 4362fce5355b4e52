// One device, reached through its memory provider alone. Thread-safe. Every call leaves the device
// selected.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "plait/plait.hpp"
#include "plait/plugin.h"

namespace plait::tools {

// The provider of `chosen` or, if that is empty, of `backend`. Null if that has none.
const plait_memory_provider* FindProvider(const std::string& backend, const std::string& chosen);
int CountDevices(const plait_memory_provider& provider);
// "8 cuda devices (NVIDIA H100)".
std::string DescribeDevices(const plait_memory_provider& provider);

// An Accelerator must outlive the memory, streams and events that it makes.
class Accelerator {
 public:
  // A stream or an event.
  using Handle = std::shared_ptr<void>;

  Accelerator(const plait_memory_provider* provider, int device);

  const plait_memory_provider& provider() const { return *provider_; }
  int device() const { return device_; }
  // The stream that operations run on.
  void* stream() const { return stream_.get(); }
  Op Place(Op op) const { return op.On(provider_, device_, stream()); }

  void Select() const { Check(provider_->select_device(device_)); }
  std::shared_ptr<std::byte[]> Allocate(uint64_t bytes) const;
  Handle MakeStream() const;
  Handle Mark(void* stream) const;
  bool Passed(const Handle& event) const;
  void Finish(void* stream) const;
  void Copy(void* to, const void* from, uint64_t bytes, void* stream) const;
  // Waits for the copy. It uses a stream of its own, so pending operations do not delay it.
  void CopyNow(void* to, const void* from, uint64_t bytes) const;

 private:
  Handle Own(void* handle, plait_status (*release)(void*)) const;

  const plait_memory_provider* provider_;
  int device_;
  Handle stream_;
  Handle copying_stream_;
};

}  // namespace plait::tools
