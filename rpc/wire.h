// What workers send each other. It is only data: no field is an address or code.
//
// A frame becomes a packet: a head with its fields and small tensors, and a blob for each large
// tensor. An envelope carries the head and announces the blobs, which follow under a tag of their
// own. Numbers have 64 bits, in the host's order. Envelopes are signed (signer.h). Blobs are not,
// since nothing parses them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "plait/rpc.hpp"

namespace plait::rpc::detail {

constexpr uint64_t kWireVersion = 4;
constexpr uint64_t kEnvelopeBytes = 16 << 10;
constexpr uint64_t kMaxHeadBytes = uint64_t{1} << 31;
constexpr uint64_t kMaxTensorBytes = uint64_t{1} << 40;
constexpr uint64_t kMaxItems = 1 << 20;

// An id's top bits are the worker that made it.
constexpr int kIdBits = 44;
constexpr int32_t kMaxWorkerNumbers = 1 << (64 - kIdBits);
inline uint64_t MakeId(int32_t worker, uint64_t number) {
  return static_cast<uint64_t>(worker) << kIdBits | number;
}
inline int32_t CreatorOf(uint64_t id) { return static_cast<int32_t>(id >> kIdBits); }

// Each comment gives the frame's numbers.
enum class Kind : uint8_t {
  kCall,
  kCreate,    // The reference.
  kFetch,     // The reference.
  kHold,      // The reference.
  kDiscover,  // The pass, and then a message and an index in it for each tensor.
  kGradient,  // The pass, the message, whether to keep the graph, and then the indices.
  kLeave,     // None. Answered once the receiver's calls to the sender are over.
  // Those above are answered by one of the next two.
  kReply,
  kFailure,   // The status.
  kDrop,      // The reference.
  kUnpin,     // The pin.
  kFlushed,   // The change of members; see References::OnChange.
  kRelease,   // The snapshot's version, the next id, and then the live ids.
  kAbort,     // The status, and the backward pass that failed.
  kShutdown,  // The round, and whether the sender was quiet.
};

struct RefId {
  int32_t owner;
  uint64_t id;
};

struct Frame {
  bool is_request() const { return kind < Kind::kReply; }

  Kind kind = Kind::kCall;
  std::vector<uint64_t> numbers{};
  uint64_t call = 0;
  uint64_t depth = 0;  // How many calls it is nested in.
  uint64_t context = 0;
  uint64_t message = 0;      // The message's number in the context, if a gradient may come back.
  uint64_t is_constant = 0;  // No gradient passes through this call, or through its reply.
  uint64_t pin = 0;          // The sender keeps `refs` alive until kUnpin returns this.
  std::string name{};        // Of the function, or of the kind of failure.
  std::string bytes{};
  std::vector<Tensor> tensors{};
  std::vector<uint64_t> tracked{};  // The indices of the tensors that have variables.
  std::vector<RefId> refs{};
};

struct Blob {
  std::shared_ptr<void> data;  // Null if there was no memory to receive it.
  uint64_t bytes = 0;
};

struct Packet {
  std::string head;
  std::vector<Blob> blobs;
};

// An envelope with no blobs has one of these for its tag. transport.h explains the last two.
constexpr uint32_t kPlainEnvelope = 0, kLastEnvelope = 1, kReceiptEnvelope = 2;

struct Envelope {
  uint32_t tag = 0;
  bool is_indirect = false;  // Its one blob is an envelope that was too long.
  std::vector<uint64_t> sizes{};
  std::string head{};
};

// Throws past a limit.
Packet Encode(const Frame& frame);
// `workers` is above every worker's number. The indices, workers and counts of numbers in the
// result are in range. Throws otherwise.
Frame Decode(Packet packet, int32_t workers);

std::string Encode(const Envelope& envelope);
Envelope DecodeEnvelope(std::string_view bytes);

// Aligned to 64 bytes. Null if memory has run out.
std::shared_ptr<void> AllocateBlob(uint64_t bytes);

}  // namespace plait::rpc::detail
