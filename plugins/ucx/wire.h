// What two ranks say to each other.
//
// They exchange packets, in order. A packet is one eager UCP message: a header, then records.
//
// Eager: a message that fits in a packet goes at once, if the sender has credit for it. The
// receiver returns that credit once the message has been received, so unexpected messages take
// bounded memory. Over TCP, where a rendezvous would save no copy, the core's longer messages are
// eager too, in consecutive parts. Their receives are never far behind.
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

// Every cache line adds to a small message's latency, so a record is cut short after `data_bytes`
// if data follows it.
struct [[gnu::packed]] Record {
  enum class Kind : uint16_t {
    kHello,    // Proves the connection while the group is created.
    kEager,    // A whole message follows.
    kFirst,    // An eager message has `bytes`, and its first part follows.
    kNext,     // Its next part follows.
    kOffer,    // Send `id` has `bytes`.
    kAccept,   // A receive waits for the first `bytes` of send `id`.
    kData,     // The next part of the oldest accepted send follows.
    kCredit,   // Returns `bytes` of credit.
    kFlush,    // Over TCP, asks whether all earlier packets have arrived.
    kFlushed,  // They have.
  };

  size_t wire_bytes() const {
    const bool only_data = kind == Kind::kEager || kind == Kind::kNext || kind == Kind::kData;
    return only_data ? offsetof(Record, id) : sizeof(Record);
  }

  Kind kind;
  uint16_t channel;
  uint32_t tag;
  uint32_t data_bytes;
  uint32_t id;
  uint64_t bytes;
};

// The largest packet on each route. With UCX's headers, it fits in one of that route's segments.
constexpr size_t kPacketOverhead = sizeof(PacketHeader) + sizeof(Record);
constexpr size_t kFabricPacketBytes = (8 << 10) + kPacketOverhead;
constexpr size_t kLocalPacketBytes = (32 << 10) + kPacketOverhead;
// With room for the header of the core's mismatch check, ahead of the data.
constexpr size_t kTcpPacketBytes = (64 << 10) + 128 + kPacketOverhead;
// For the parts of a longer message. Linux passes at most 64 KiB through its network stack at a
// time, headers included, so a full packet would go as a large piece and a tiny one.
constexpr size_t kTcpStreamPacketBytes = 62 << 10;

// On a fabric, accepted data of this size or more is not copied.
constexpr uint64_t kZeroCopyBytes = 65 << 10;

// The most credit that the user's messages may use. Those in parts can use the whole window.
constexpr uint64_t kMaxUserCredit = 2 << 20;

// About the memory that an unexpected message takes.
constexpr uint64_t CreditFor(uint64_t bytes) { return bytes + 256; }

constexpr uint64_t kPacketTag = 0;
constexpr uint64_t ZeroCopyTag(int source, uint32_t id) {
  return (static_cast<uint64_t>(source) + 1) << 32 | id;
}

}  // namespace plait::ucx
