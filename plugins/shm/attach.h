// How the ranks of a group get hold of each other's memory. It is all anonymous: rank 0 hands the
// descriptors round over a Unix socket, to processes of the same user that know the group's token.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "plugins/boundary/socket.h"
#include "plugins/shm/placement.h"
#include "plugins/shm/system.h"

namespace plait::shm {

// What a rank tells the others about itself.
struct Contact {
  SocketName doorbell;
  SocketName listener;  // Rank 0's is where the descriptors are exchanged.
  int64_t pid;
  uint64_t token;
  uint64_t token_address;  // For checking that cross-memory attach reaches this very process.
  uint64_t cache_bytes;    // Of its core's level-2 cache, or 0 if that is unknown.
  Placement placement;
};

// Datagram sockets, on which the ranks sleep.
struct Doorbell {
  void Ring(int rank) const;
  // Forgets the rings that this rank has had.
  void Clear() const;

  File socket;
  std::vector<SocketName> names;  // By rank.
};

struct Attachment {
  std::vector<Contact> contacts;
  Doorbell doorbell;
  std::shared_ptr<std::byte> segment;
  std::vector<File> heaps;
};

// Sets `token`, which must stay where it is for the life of the group.
Attachment Attach(const plait_setup& setup, uint64_t segment_bytes, uint64_t& token);

}  // namespace plait::shm
