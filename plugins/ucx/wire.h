// What two ranks say to each other.
//
// They exchange packets, in order. A packet is one eager UCP message: a header, then records.
//
// Eager: a message that fits in a packet goes at once, if the sender has credit for it. The
// receiver returns that credit once the message has been received, so early messages take bounded
// memory.
//
// Rendezvous: any other message is offered. The receiver accepts when a receive matches, and the
// data follows in the order of acceptance: in packets or, on a fabric, as one zero-copy UCP
// message.
#pragma once

#include <cstddef>
#include <cstdint>

namespace plait::ucx {

struct PacketHeader {
  uint64_t token;  // The receiver's, which only the group knows.
  uint32_t source;
  uint32_t bytes;  // With this header.
};

struct Record {
  enum class Kind : uint32_t {
    kHello,   // Proves the connection while the group is created.
    kEager,   // A whole message of `bytes` follows.
    kOffer,   // Send `id` has `bytes`.
    kAccept,  // A receive waits for the first `bytes` of send `id`.
    kData,    // The next `bytes` of the oldest accepted send follow.
    kCredit,  // Returns `bytes` of credit.
  };

  Kind kind;
  uint32_t channel;
  uint32_t tag;
  uint32_t id;
  uint64_t bytes;
};

// The largest packet on each route. With UCX's headers, it fits in one of that route's segments.
constexpr size_t kPacketOverhead = sizeof(PacketHeader) + sizeof(Record);
constexpr size_t kFabricPacketBytes = (8 << 10) + kPacketOverhead;
constexpr size_t kNearPacketBytes = (32 << 10) + kPacketOverhead;
constexpr size_t kTcpPacketBytes = (64 << 10) + kPacketOverhead;

// On a fabric, accepted data of this size or more is not copied.
constexpr uint64_t kZeroCopyBytes = 65 << 10;

// About the memory that an early message takes.
constexpr uint64_t CreditFor(uint64_t bytes) { return bytes + 256; }

constexpr uint64_t kPacketTag = 0;
constexpr uint64_t ZeroCopyTag(int source, uint32_t id) {
  return (static_cast<uint64_t>(source) + 1) << 32 | id;
}

}  // namespace plait::ucx
