// One stripe of a large collective: a run of its pieces, with counters and a part of every slot to
// itself. So stripes need nothing of each other, and each may have a thread.
//
// A piece has one chunk of every block (see plan.h). It takes one of three routes:
//
// - Mapped (mapped.cc): if all buffers came from plait_alloc, the ranks use each other's directly.
// - Staged (staged.cc): otherwise the data passes through the slots, which stay in cache.
// - Tree (tree_route.cc): a reduction, unless the tree is flat.
#pragma once

#include <array>
#include <vector>

#include "plugins/shm/copy_policy.h"
#include "plugins/shm/peer_memory.h"
#include "plugins/shm/plan.h"
#include "plugins/shm/reduction.h"
#include "plugins/shm/segment.h"
#include "plugins/shm/tree.h"

namespace plait::shm {

enum class Route : uint8_t { kMapped, kStaged, kTree };

// What the stripes of a collective share. None of them changes it.
struct LargeCall {
  template <typename Byte>
  std::span<Byte> ChunkOf(std::span<Byte> block, uint64_t piece) const {
    return Part(block, piece * chunk_bytes, chunk_bytes);
  }
  // A peer's block for a rank, within its mapped input.
  const std::byte* MappedBlock(int sender, int receiver) const;

  const Segment& segment;
  const Tree& tree;
  const std::vector<Tree::Step> path;  // This rank's.
  const Reduction& reduction;
  const CopyPolicy copy;

  Plan plan{};
  uint64_t number = 0;  // Among the group's collectives.
  Route route = Route::kStaged;
  bool mapped = false;
  bool bypasses_caches = false;  // The output is too large to stay in them.
  uint64_t longest_block = 0;
  uint64_t chunk_bytes = 0;
  uint64_t slot_bytes = 0;  // Of one stripe.
  std::vector<MappedBuffer> mapped_inputs{};
  std::vector<MappedBuffer> mapped_outputs{};
};

class alignas(kLine) Stripe {
 public:
  Stripe(const LargeCall& call, int index);

  // Forgets the last call's progress.
  void Reset();
  // Gives it pieces of the call. This may be repeated with a later end.
  void Assign(uint64_t first, uint64_t end) {
    first_ = first;
    pieces_ = end - first;
  }
  // Takes one piece through one stage, if any is ready. The caller wakes the other ranks.
  bool Step();
  // On the staged route, this stage may come before the ranks have agreed.
  bool TryFill();
  bool finished() const { return finished_; }
  // A rank that aborted while this stripe was reading its input, or -1.
  int aborted_peer() const { return aborted_peer_; }

 private:
  // `piece` is always counted from the stripe's first in this call.
  Counters& CountersOf(int rank) const { return call_.segment.area(rank).counters[index_]; }
  std::byte* SlotOf(int rank, uint64_t piece) const {
    return call_.segment.slot(rank, earlier_ + piece) + index_ * call_.slot_bytes;
  }
  bool Passed(const Counter& counter, uint64_t piece) const {
    return counter.pieces.load(std::memory_order_acquire) > earlier_ + piece;
  }
  bool AllPassed(Counter Counters::* stage, uint64_t piece) const;
  void Publish(Counter& counter, uint64_t pieces) const {
    counter.pieces.store(earlier_ + pieces, std::memory_order_release);
  }
  template <typename Byte>
  std::span<Byte> ChunkOf(std::span<Byte> block, uint64_t piece) const {
    return call_.ChunkOf(block, first_ + piece);
  }
  // For after reading these ranks' own inputs, which one that has aborted may have overwritten.
  template <typename Ranks>
  bool FindAborted(Ranks&& ranks) {
    Fence(std::memory_order_acquire);
    for (const int rank : ranks) {
      if (call_.segment.area(rank).aborted.load(std::memory_order_relaxed) != 0)
        aborted_peer_ = rank;
    }
    return aborted_peer_ >= 0;
  }

  // mapped.cc
  bool StepMapped();
  void ProcessMapped(uint64_t start);

  // staged.cc
  bool StepStaged();
  bool TryKeep();
  bool TryProcess();
  void CopyPiece();
  void ReducePiece();
  bool TryDrain();
  // The sender whose slot carries a rank's share of a shared result.
  int CarrierFor(int receiver) const { return (receiver + 1) % size_; }
  std::byte* Chunk(int sender, int receiver, uint64_t piece) const {
    return SlotOf(sender, piece) + (call_.plan.scatters() ? receiver * call_.chunk_bytes : 0);
  }

  // tree_route.cc
  class TreeRoute;
  bool StepTree();

  const LargeCall& call_;
  const int index_;
  const int rank_;
  const int size_;
  std::vector<const void*> sources_;
  std::vector<void*> targets_;

  uint64_t earlier_ = 0;  // Pieces of earlier calls, which the counters include.
  uint64_t first_ = 0;
  uint64_t pieces_ = 0;
  // How many pieces this rank has taken through each stage.
  uint64_t filled_ = 0;
  uint64_t kept_ = 0;
  uint64_t processed_ = 0;
  uint64_t done_ = 0;
  std::array<uint64_t, Tree::kMaxDepth> reduced_{};  // By step of the path.
  std::array<uint64_t, Tree::kMaxDepth> copied_{};
  bool finished_ = false;
  int aborted_peer_ = -1;
};

}  // namespace plait::shm
