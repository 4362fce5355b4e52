// Reaching into another rank's own buffers: by mapping its heap, or by cross-memory attach.
#pragma once

#include <memory>
#include <vector>

#include "plugins/shm/attach.h"
#include "plugins/shm/layout.h"

namespace plait::shm {

// Where one of this rank's buffers lies in its own heap.
Location Locate(const void* buffer, uint64_t bytes);

// A peer's buffer, mapped for as long as this is held.
using MappedBuffer = std::shared_ptr<std::byte>;

struct PeerHeap;

class PeerMemory {
 public:
  PeerMemory(std::vector<Contact> contacts, std::vector<File> heaps, bool use_cma);

  // Null if the location is not in the heap.
  MappedBuffer Map(int rank, const Location& location) const;

  // Whether cross-memory attach reaches the rank. The first call probes it.
  bool CanRead(int rank);
  // False if the rank is gone, or the memory is.
  bool Read(int rank, uint64_t address, void* to, uint64_t bytes) const;

 private:
  enum class Access : uint8_t { kUnknown, kAllowed, kDenied };

  std::vector<Contact> contacts_;
  std::vector<std::shared_ptr<const PeerHeap>> heaps_;
  std::vector<Access> access_;
};

}  // namespace plait::shm
