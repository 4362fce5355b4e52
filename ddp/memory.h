// Allocates and copies in the host's memory, or in one device's. Streams are ignored on the host.
#pragma once

#include <functional>
#include <memory>

#include "plait/ddp.hpp"
#include "plait/plugin.h"

namespace plait::ddp {

// Every call leaves the thread's selected device as it was.
class Memory {
 public:
  explicit Memory(const Options& options);

  const plait_memory_provider* provider() const { return provider_; }
  int32_t device() const { return device_; }
  void* own_stream() const { return stream_.get(); }

  // The result is never null, and may outlive this object.
  std::shared_ptr<void> Allocate(uint64_t bytes) const;
  void Copy(void* to, const void* from, uint64_t bytes, void* stream) const;
  void Zero(void* to, uint64_t bytes, void* stream) const;
  // Makes later work on `stream` wait for the work that is on `earlier` now.
  void WaitStream(void* stream, void* earlier) const;
  void Synchronize(void* stream) const;

 private:
  std::shared_ptr<void> Own(void* handle, plait_status (*release)(void*)) const;

  const plait_memory_provider* provider_;
  int32_t device_;
  bool copy_on_fork_;
  std::function<std::shared_ptr<void>(uint64_t)> allocate_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<void> event_;
  std::shared_ptr<void> zeros_;  // A provider has no memset, so Zero copies these.
};

// A buffer that loses its contents when it grows.
class ScratchBuffer {
 public:
  std::byte* Reserve(const Memory& memory, uint64_t bytes);
  uint64_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> data_;
  uint64_t bytes_ = 0;
};

}  // namespace plait::ddp
