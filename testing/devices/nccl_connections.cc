#include "testing/devices/nccl_connections.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "testing/devices/hardware.h"

namespace plait::simulated {
namespace {

using Kind = Operation::Kind;

constexpr uint8_t kSends = 1;
constexpr uint8_t kReceives = 2;
constexpr uint64_t kBufferBytes = 4096;

// A small allreduce takes the tree, and the others the ring. The three that NCCL builds from sends
// and receives connect those, by root.
int AlgorithmOf(const Operation& operation) {
  if (operation.kind == Kind::kAllReduce && operation.count * SizeOf(operation.type) < 50000) {
    return -1;
  }
  const bool by_messages = operation.kind == Kind::kGather || operation.kind == Kind::kScatter ||
                           operation.kind == Kind::kAlltoAll;
  return by_messages ? 16 * operation.peer + static_cast<int>(operation.kind) : -2;
}

}  // namespace

Connections::Connections(const std::string& name, int rank, int size)
    : bootstrap_(name + "host-", rank, size),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  const sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    listen(listener_, SOMAXCONN);
  }
}

// Freeing memory waits for all the device's kernels, other communicators' too.
Connections::~Connections() {
  close(listener_);
  for (void* buffer : buffers_) Release(buffer);
}

Failure Connections::TakeBuffer() {
  void* const buffer = Allocate(kBufferBytes);
  if (buffer == nullptr) return {ncclUnhandledCudaError, "Cuda failure 2 'out of memory'"};
  buffers_.push_back(buffer);
  return {};
}

// NCCL accepts whoever is next, and waits for its first bytes with no timeout (misc/socket.cc).
void Connections::ServeStrangers() const {
  for (int caller; (caller = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    pollfd watched{caller, POLLIN, 0};
    while (!bootstrap_.aborted() && poll(&watched, 1, 1) <= 0) {
    }
    close(caller);
  }
}

Failure Connections::Prepare(const std::vector<Operation>& operations) {
  std::map<int, uint8_t> wanted;
  for (const Operation& operation : operations) {
    if (operation.is_p2p()) {
      const uint8_t direction = operation.kind == Kind::kSend ? kSends : kReceives;
      if ((directions_[operation.peer] & direction) == 0) wanted[operation.peer] |= direction;
    } else if (algorithms_.insert(AlgorithmOf(operation)).second) {
      for (int peer = 0; peer < bootstrap_.size(); ++peer) wanted[peer] = kSends | kReceives;
    }
  }
  if (wanted.empty()) return {};
  if (const Failure failure = TakeBuffer(); failure.result != ncclSuccess) return failure;
  ServeStrangers();
  std::map<int, uint8_t> theirs;
  std::vector<Move> moves;
  for (auto& [peer, directions] : wanted) {
    moves.push_back({true, peer, reinterpret_cast<std::byte*>(&directions), 1});
    moves.push_back({false, peer, reinterpret_cast<std::byte*>(&theirs[peer]), 1});
  }
  if (bootstrap_.Run(moves) != Wires::Outcome::kDone) return {ncclInternalError, "aborted"};
  for (const auto& [peer, directions] : wanted) {
    if (theirs[peer] == 0) return {ncclRemoteError, "the connection was closed"};
    // Both directions go in one message, whose length each side takes from its own calls.
    const auto mirrored = static_cast<uint8_t>((directions << 1 | directions >> 1) & 3);
    if (theirs[peer] != mirrored) return {ncclInternalError, "Message truncated"};
  }
  for (const Operation& each : operations) {
    if (each.is_p2p()) directions_[each.peer] |= each.kind == Kind::kSend ? kSends : kReceives;
  }
  return {};
}

}  // namespace plait::simulated
