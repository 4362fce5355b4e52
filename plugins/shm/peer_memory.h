// Reaching into another rank's own buffers: by mapping its heap, or by cross-memory attach.
#pragma once

#include <memory>
#include <vector>

#include "plugins/shm/attach.h"
#include "plugins/shm/peer_heap.h"

namespace plait::shm {

class PeerMemory {
 public:
  PeerMemory(std::vector<Contact> contacts, std::vector<File> heaps, bool use_cma);

  MappedBuffer Map(int rank, const Location& location) const { return heaps_[rank]->Map(location); }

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
