#include "plugins/shm/peer_memory.h"

#include <sys/uio.h>

namespace plait::shm {
namespace {

iovec Remote(uint64_t address, uint64_t bytes) { return {std::bit_cast<void*>(address), bytes}; }

}  // namespace

PeerMemory::PeerMemory(std::vector<Contact> contacts, std::vector<File> heaps, bool use_cma)
    : contacts_(std::move(contacts)),
      access_(contacts_.size(), use_cma ? Access::kUnknown : Access::kDenied) {
  for (File& file : heaps) heaps_.push_back(PeerHeap::Share(std::move(file)));
}

bool PeerMemory::CanRead(int rank) {
  if (access_[rank] == Access::kUnknown) {
    access_[rank] = Read(rank, 0, nullptr, 0) ? Access::kAllowed : Access::kDenied;
  }
  return access_[rank] == Access::kAllowed;
}

// Reads the peer's token too, since its process id may have been reused, or belong to another
// PID namespace.
bool PeerMemory::Read(int rank, uint64_t address, void* to, uint64_t bytes) const {
  const Contact& peer = contacts_[rank];
  uint64_t token = 0;
  const std::array<iovec, 2> local{{{&token, sizeof(token)}, {to, bytes}}};
  const std::array remote{Remote(peer.token_address, sizeof(token)), Remote(address, bytes)};
  return process_vm_readv(static_cast<pid_t>(peer.pid), local.data(), local.size(), remote.data(),
                          remote.size(), 0) == static_cast<ssize_t>(sizeof(token) + bytes) &&
         token == peer.token;
}

}  // namespace plait::shm
