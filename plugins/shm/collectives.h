// The collectives, one at a time. A rank starts each by publishing a cell with the call's
// fingerprint, which every other rank compares with its own. The data takes one of three routes:
//
// - Inline (inline.cc): a small payload travels in the cell, and each rank computes its own result.
//   A rank that only sends goes ahead: it returns at once, and compares this call during its next.
// - Mapped (mapped.cc): if all buffers came from plait_alloc, the ranks use each other's directly.
// - Staged (staged.cc): otherwise the data passes through the slots, which stay in cache.
//
// The last two work in steps called pieces. A piece has one chunk of every block (see plan.h).
// Every route reduces the ranks in order, in one pass, so the route has no effect on the bits.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "plugins/shm/copy_policy.h"
#include "plugins/shm/peer_memory.h"
#include "plugins/shm/plan.h"
#include "plugins/shm/segment.h"

namespace plait::shm {

class Collectives {
 public:
  struct Settings {
    uint64_t inline_bytes;
    uint64_t chunk_bytes;
    CopyPolicy copy;
    bool strict;  // No rank goes ahead.
  };

  Collectives(Segment& segment, PeerMemory& peers, const Settings& settings);
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  ~Collectives();

  static bool Supports(plait_kind kind);
  void Start(const plait_task& task);
  // Returns whether anything happened.
  bool Progress() { return route_ != Route::kIdle && advance_(*this); }
  // Fails the current collective, if any. None can run after that.
  [[gnu::noinline]] void Fail(plait_status status, const char* why, int culprit = -1);

 private:
  enum class Route : uint8_t { kIdle, kInline, kUndecided, kMapped, kStaged };
  using Counter = Atomic<uint64_t> Counters::*;

  // collectives.cc
  Cell& CellOf(int rank, uint64_t call) const {
    return segment_.area(rank).cells[call % Area::kCells];
  }
  Cell& CellOf(int rank) const { return CellOf(rank, calls_); }
  void PublishCell(Cell& cell, const plait_task& task);
  [[gnu::noinline]] void StartLarge(const plait_task& task);
  void DescribeBuffers(Cell::Buffers& buffers) const;
  bool AdvanceLarge();
  bool CompareFingerprints(uint64_t call);
  [[gnu::cold, gnu::noinline]] void FailWithMismatch(uint64_t call);
  void ChooseRoute();
  void Reduce(uint32_t output_count, uint64_t bytes);
  bool AllReached(Counter counter, uint64_t target) const;
  void Publish(Counter counter, uint64_t value);
  void Finish(const plait_outcome* outcome = nullptr);

  // inline.cc
  using Starter = void (*)(Collectives& self, const plait_task& task);
  static const std::array<Starter, core::kKinds.size()> kStarters;  // By kind. Null if unsupported.
  template <plait_kind Kind>
  [[gnu::flatten]] static void StartAs(Collectives& self, const plait_task& task);
  template <plait_kind Kind>
  [[gnu::flatten]] static bool AdvanceAs(Collectives& self);
  void PrefetchAwaitedCell(const Plan& plan) const;
  bool AdvanceInline(const Plan& plan, bool has_data);
  void ReadCells(const Plan& plan);

  // mapped.cc
  void MapBuffers();
  [[gnu::noinline]] void UnmapBuffers();
  bool AdvanceMapped();
  void ProcessMapped(uint64_t start, uint64_t bytes);

  // staged.cc
  void PlanPieces();
  bool AdvanceStaged();
  bool TryFill();
  bool TryProcess();
  void CopyPiece();
  void ReducePiece();
  bool TryDrain();
  // The sender whose slot carries a rank's share of a shared result.
  int CarrierFor(int receiver) const { return (receiver + 1) % size_; }
  std::byte* Chunk(int sender, int receiver, uint64_t piece) const;
  template <typename Byte>
  std::span<Byte> ChunkOf(std::span<Byte> block, uint64_t piece) const {
    return Part(block, piece * chunk_bytes_, chunk_bytes_);
  }

  Segment& segment_;
  PeerMemory& peers_;
  const int rank_;
  const int size_;
  const Settings settings_;
  std::vector<const Area*> others_;
  uint64_t calls_ = 0;
  uint64_t agreed_ = 0;  // The last call that this rank has compared with every other's.
  size_t compared_ = 0;  // How many of `others_` it has compared the next call with.
  // Of this call and the one before. Reading them back from the cell could miss the cache.
  std::array<plait_fingerprint, 2> fingerprints_{};
  uint64_t first_piece_ = 0;  // Of the current collective, in the counters' numbering.
  bool broken_ = false;

  const plait_task* task_ = nullptr;
  Route route_ = Route::kIdle;
  bool (*advance_)(Collectives& self) = nullptr;
  plait_reduce_kernel kernel_ = nullptr;
  std::pair<plait_type, plait_reduction> kernel_for_{-1, -1};
  std::vector<const void*> sources_;
  std::vector<void*> targets_;

  // Of a large collective.
  Plan plan_;
  uint64_t longest_block_ = 0;
  uint64_t chunk_bytes_ = 0;
  uint64_t pieces_ = 0;
  uint64_t filled_ = 0;
  uint64_t processed_ = 0;
  uint64_t done_ = 0;
  std::vector<MappedBuffer> mapped_inputs_;
  std::vector<MappedBuffer> mapped_outputs_;
};

}  // namespace plait::shm
