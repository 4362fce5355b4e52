// The group's shared segment. Every word has one writer at a time, the sleepers' bits aside, so
// there are no locks, and a rank that dies at any point blocks nobody but those who wait for it. A
// change here needs a new wire version. collectives.h and p2p.h have the protocols that use it.
//
//   segment: sleepers | area of rank 0 | area of rank 1 | ...
//   area:    counters | cells | a relay's cells | slots | a FIFO from each rank
//   FIFO:    cursors | records | payload ring
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "plait/plugin.h"
#include "plugins/shm/atomic.h"
#include "plugins/shm/tree.h"

namespace plait::shm {

constexpr uint32_t kWireVersion = 3;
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

// A bit for each rank that has asked to be woken.
struct alignas(kPage) Sleepers {
  std::array<Atomic<uint64_t>, kMaxRanks / 64> bits;
};

// Large collectives move in pieces, which each stripe numbers through the life of the group. A
// counter says how many pieces its rank has taken through one stage.
struct alignas(kLine) Counter {
  Atomic<uint64_t> pieces;
};

struct Counters {
  Counter filled;     // Copied into its slots.
  Counter processed;  // Read from the others' slots, and reduced.
  Counter done;       // Finished with, in every rank's slot.
  // On the tree route, by a node's depth: its slots have its share of these for that node.
  std::array<Counter, Tree::kMaxDepth> partials;
  std::array<Counter, Tree::kMaxDepth> results;
};

// A rank starts every collective by writing the next of its cells, and then the cell's sequence
// number. A small payload and the fingerprint lie beside that number, so a small collective costs
// one trip between cores, the mismatch check included.
struct alignas(kLine) Cell {
  static constexpr uint64_t kCapacity = 16 * kKiB;

  // What decides a large collective's route and pieces.
  struct Terms {
    void Merge(const Terms& other) {
      mapped &= other.mapped;
      stripes = std::min(stripes, other.stripes);
      longest_block = std::max(longest_block, other.longest_block);
    }

    bool mapped;  // Every buffer that peers need is in the heap.
    uint32_t stripes;
    uint64_t longest_block;
  };
  // What a large collective writes instead of its payload.
  struct Buffers {
    Terms terms;
    Location input;
    Location output;
    std::array<uint64_t, kMaxRanks> block_starts;  // Within the input.
  };

  Atomic<uint64_t> sequence;
  plait_fingerprint fingerprint;
  union {
    std::array<std::byte, kCapacity + 64> payload;
    Buffers buffers;
  };
};

inline bool Same(const plait_fingerprint& a, const plait_fingerprint& b) {
  return std::memcmp(&a, &b, sizeof(a)) == 0;
}

// One step of a send or receive, in a FIFO from one rank to another.
struct alignas(kLine) Record {
  static constexpr uint64_t kCapacity = 104;

  enum class Type : uint8_t {
    kEager,     // A whole message.
    kOffer,     // A message that waits for its receive.
    kAccept,    // The receiver asks for the first `bytes` of an offer to be streamed.
    kData,      // The next bytes of an accepted offer.
    kFinished,  // The receiver has read an offer from the sender's memory.
  };
  struct Source {
    uint64_t address;
    Location location;
  };

  Atomic<uint32_t> sequence;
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

struct Fifo {
  static constexpr uint32_t kRecords = 32;

  // Written by the reader.
  alignas(kLine) Atomic<uint32_t> records_read;
  Atomic<uint64_t> ring_read;
  Atomic<uint64_t> credit_returned;
  // The writer has failed its sends, and so returned the buffers that it offered.
  alignas(kLine) Atomic<uint32_t> aborted;
  std::array<Record, kRecords> records;
};

struct Area {
  static constexpr uint64_t kCells = 4;
  static constexpr int kStripes = 8;

  // The rank has failed a collective, and so returned buffers that others may still be reading.
  alignas(kLine) Atomic<uint32_t> aborted;
  // The core's number for the last collective that the rank finished. Read only after its death.
  alignas(kLine) std::atomic<int64_t> last_finished;
  std::array<Counters, kStripes> counters;
  std::array<Cell, kCells> cells;
  std::array<Cell, 2> relay_cells;  // For the node of the tree that this rank relays for.
};

// The sizes that follow from the number of ranks.
struct Layout {
  static constexpr uint64_t kSlots = 4;
  static constexpr uint64_t kSlotBytes = 1 * kMiB;
  static constexpr uint64_t kLargestChunk = 256 * kKiB;
  static constexpr uint64_t kBudget = 8 * kMiB;

  constexpr explicit Layout(uint64_t ranks)
      : ring_bytes(std::min(std::bit_floor(2 * kMiB / ranks), 256 * kKiB)),
        credit_bytes(768 * kKiB / ranks),
        slots_start(RoundUp(sizeof(Area), kPage)),
        fifos_start(slots_start + kSlots * kSlotBytes),
        fifo_bytes(sizeof(Fifo) + ring_bytes),
        area_bytes(RoundUp(fifos_start + ranks * fifo_bytes, kPage)),
        segment_bytes(sizeof(Sleepers) + ranks * area_bytes) {}

  uint64_t ring_bytes;
  // How much of one sender's unexpected eager messages a receiver may have to hold.
  uint64_t credit_bytes;
  uint64_t slots_start;
  uint64_t fifos_start;
  uint64_t fifo_bytes;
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
