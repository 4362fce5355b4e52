// The group's shared segment. Every word has one writer at a time, the sleepers' bits aside, so
// there are no locks, and a rank that dies at any point blocks nobody but those who wait for it. A
// change here needs a new wire version.
//
//   sleepers | area of rank 0 | area of rank 1 | ...
//   area:    counters | cells | slots | a channel from each rank
//   channel: cursors | records | payload ring
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "plait/plugin.h"

namespace plait::shm {

constexpr uint32_t kWireVersion = 2;
constexpr int kMaxRanks = 256;
// Processors fetch cache lines in pairs.
constexpr size_t kLine = 128;
constexpr size_t kPage = 4096;
constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;

constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Where a buffer lies in its owner's heap.
struct Location {
  bool operator==(const Location&) const = default;

  uint64_t allocation_offset;
  uint64_t allocation_bytes;  // 0 if it is not in the heap.
  uint64_t start;             // Within the allocation.
};

struct alignas(kPage) Sleepers {
  std::array<std::atomic<uint64_t>, kMaxRanks / 64> bits;
};

// Large collectives move in pieces, numbered through the life of the group. Each counter says how
// many its rank has taken through that stage.
struct Counters {
  alignas(kLine) std::atomic<uint64_t> filled;  // Copied into its slots.
  alignas(kLine) std::atomic<uint64_t> worked;  // Read from the others' slots, and reduced.
  alignas(kLine) std::atomic<uint64_t> done;    // It has no more use for anybody's slot.
  // It has handed back the buffers of a collective that others may still be reading.
  alignas(kLine) std::atomic<uint32_t> gave_up;
  // The core's number for the last collective that it finished. Read only after its death.
  alignas(kLine) std::atomic<int64_t> last_finished;
};

// A rank opens every collective by writing the next of its cells. A small payload arrives with the
// stamp, so that a small collective costs one trip between cores, the check included.
struct alignas(kLine) Cell {
  static constexpr uint64_t kCapacity = 16 * kKiB;

  // What a large collective writes instead of its payload.
  struct Buffers {
    uint64_t mapped;  // Nonzero if every buffer that peers need is in the heap.
    uint64_t longest_block;
    Location input;
    Location output;
    std::array<uint64_t, kMaxRanks> block_starts;  // Within the input.
  };

  std::atomic<uint64_t> stamp;
  plait_fingerprint fingerprint;
  union {
    std::array<std::byte, kCapacity + 64> payload;
    Buffers buffers;
  };
};

// One step of a send or receive, in a channel from one rank to another.
struct alignas(kLine) Record {
  static constexpr uint64_t kCapacity = 104;

  enum class Type : uint8_t {
    kMessage,  // A whole, small message.
    kOffer,    // A message that waits for its receive.
    kAccept,   // Stream `bytes` of that offer to me.
    kData,     // The next bytes of an accepted offer.
    kTaken,    // I have read that offer out of your memory.
  };
  struct Source {
    uint64_t address;
    Location location;
  };

  std::atomic<uint32_t> stamp;
  Type type;
  uint8_t channel;
  uint32_t tag;
  uint32_t offer;
  uint64_t bytes;
  union {
    std::array<std::byte, kCapacity> payload;  // A longer one is next in the ring.
    Source source;
  };
};

struct Channel {
  static constexpr uint32_t kRecords = 32;

  // Written by the reader.
  alignas(kLine) std::atomic<uint32_t> records_read;
  std::atomic<uint64_t> ring_read;
  std::atomic<uint64_t> credit_returned;
  // The writer has handed back the buffers of its offers.
  alignas(kLine) std::atomic<uint32_t> withdrawn;
  std::array<Record, kRecords> records;
};

struct Area {
  static constexpr uint64_t kCells = 4;

  Counters counters;
  std::array<Cell, kCells> cells;
};

// The sizes that follow from the number of ranks.
struct Layout {
  static constexpr uint64_t kSlots = 4;
  static constexpr uint64_t kLargestPiece = 256 * kKiB;
  static constexpr uint64_t kBudget = 8 * kMiB;

  constexpr explicit Layout(uint64_t ranks)
      : slot_bytes(std::min(ranks * kLargestPiece, 1 * kMiB)),
        ring_bytes(std::min(std::bit_floor(2 * kMiB / ranks), 256 * kKiB)),
        credit_bytes(768 * kKiB / ranks),
        slots_start(RoundUp(sizeof(Area), kPage)),
        channels_start(slots_start + kSlots * slot_bytes),
        channel_bytes(sizeof(Channel) + ring_bytes),
        area_bytes(RoundUp(channels_start + ranks * channel_bytes, kPage)),
        segment_bytes(sizeof(Sleepers) + ranks * area_bytes) {}

  uint64_t slot_bytes;
  uint64_t ring_bytes;
  // How much of one sender's unmatched messages a receiver may have to copy aside.
  uint64_t credit_bytes;
  uint64_t slots_start;
  uint64_t channels_start;
  uint64_t channel_bytes;
  uint64_t area_bytes;
  uint64_t segment_bytes;
};

constexpr bool WithinBudget() {
  for (uint64_t ranks = 1; ranks <= kMaxRanks; ++ranks) {
    const Layout layout(ranks);
    if (layout.segment_bytes / ranks + layout.credit_bytes * ranks > Layout::kBudget) return false;
  }
  return true;
}

static_assert(WithinBudget());
static_assert(sizeof(Record) == kLine);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

}  // namespace plait::shm
