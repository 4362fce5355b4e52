// The core's extensions, and shared mappings.
#pragma once

#include <sys/mman.h>

#include <cstddef>

#include "core/transport/shm_extension.h"
#include "plugins/boundary/file.h"
#include "plugins/boundary/host.h"

namespace plait::shm {

using namespace plait::plugin;

// Set when the plugin loads.
inline const plait_shared_heap* heap = nullptr;
inline const ShmHost* shm_host = nullptr;

class Mapping {
 public:
  Mapping(const File& file, uint64_t offset, uint64_t bytes)
      : start_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                    static_cast<off_t>(offset))),
        bytes_(bytes) {
    if (start_ == MAP_FAILED) FailWithErrno("cannot map shared memory", PLAIT_ERROR_LIMIT);
    // A forked child would otherwise keep the memory alive.
    madvise(start_, bytes_, MADV_DONTFORK);
    // Dumping core would fill a peer's heap in, holes and all.
    madvise(start_, bytes_, MADV_DONTDUMP);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(start_, bytes_); }

  std::byte* start() const { return static_cast<std::byte*>(start_); }
  uint64_t bytes() const { return bytes_; }

 private:
  void* start_;
  uint64_t bytes_;
};

}  // namespace plait::shm
