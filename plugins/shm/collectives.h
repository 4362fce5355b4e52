// The collectives, one at a time, by one of three routes:
//
// - In the cell: a small payload travels with the fingerprint, and each rank computes its own
//   result. A rank that only sends goes ahead, and compares this call during its next.
// - Mapped: if all ranks' buffers came from plait_alloc, they work on each other's directly.
// - Staged: otherwise pieces pass through the slots, which are small enough to stay in cache.
//
// Each reduces the ranks in order, in one pass, so the route has no effect on the bits.
#pragma once

#include <utility>
#include <vector>

#include "plugins/shm/handover.h"
#include "plugins/shm/peer_memory.h"
#include "plugins/shm/plan.h"
#include "plugins/shm/segment.h"

namespace plait::shm {

class Collectives {
 public:
  struct Settings {
    uint64_t inline_bytes;
    uint64_t piece_bytes;
    Handover handover;
    bool strict;  // No rank goes ahead.
  };

  Collectives(Segment& segment, PeerMemory& peers, const Settings& settings);
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  ~Collectives();

  void Start(const plait_task& task);
  // Returns whether anything happened.
  bool Progress() { return route_ != Route::kIdle && advance_(*this); }
  // Fails the current collective, if any. None can run after that.
  [[gnu::noinline]] void GiveUp(plait_status status, const char* why, int culprit = -1);

 private:
  enum class Route : uint8_t { kIdle, kInCell, kUndecided, kMapped, kStaged };
  using Counter = std::atomic<uint64_t> Counters::*;

  // collectives.cc
  Cell& CellOf(int rank, uint64_t call) const {
    return segment_.area(rank).cells[call % Area::kCells];
  }
  Cell& CellOf(int rank) const { return CellOf(rank, calls_); }
  void Open(Cell& cell, const plait_task& task);
  [[gnu::noinline]] void StartLarge(const plait_task& task);
  void DescribeBuffers(Cell::Buffers& buffers) const;
  bool AdvanceLarge();
  bool Meet(uint64_t call);
  [[gnu::cold, gnu::noinline]] void Disagree(uint64_t call);
  void ChooseRoute();
  void Reduce(uint32_t output_count, uint64_t bytes);
  bool AllReached(Counter counter, uint64_t target) const;
  void Publish(Counter counter, uint64_t value);
  void Finish(const plait_outcome* outcome = nullptr);

  // in_cell.cc
  template <plait_kind Kind>
  [[gnu::flatten]] static void StartAs(Collectives& self, const plait_task& task);
  template <plait_kind Kind>
  [[gnu::flatten]] static bool AdvanceAs(Collectives& self);
  void FetchAwaitedCell(const Plan& plan) const;
  bool AdvanceInCell(const Plan& plan, bool has_data);
  void TakeFromCells(const Plan& plan);

  // mapped.cc
  void MapBuffers();
  [[gnu::noinline]] void UnmapBuffers();
  bool AdvanceMapped();
  void WorkMapped(uint64_t start, uint64_t bytes);

  // staged.cc
  void PlanPieces();
  bool AdvanceStaged();
  bool TryFill();
  bool TryWork();
  void TakePiece();
  void ReducePiece();
  bool TryDrain();
  // The giver over whose lane a taker's shared result goes back.
  int CarrierFor(int taker) const { return (taker + 1) % size_; }
  std::byte* Lane(int giver, int taker, uint64_t piece) const;
  template <typename Byte>
  std::span<Byte> PieceOf(std::span<Byte> block, uint64_t piece) const {
    return Part(block, piece * lane_bytes_, lane_bytes_);
  }

  Segment& segment_;
  PeerMemory& peers_;
  const int rank_;
  const int size_;
  const Settings settings_;
  std::vector<const Area*> others_;
  uint64_t calls_ = 0;
  uint64_t agreed_ = 0;  // The last call that this rank has compared with every other's.
  size_t met_ = 0;       // How many others it has compared the one after that with.
  // Those of this call and the one before. Its own cell may be in another core's cache by now.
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
  uint64_t lane_bytes_ = 0;
  uint64_t pieces_ = 0;
  uint64_t filled_ = 0;
  uint64_t worked_ = 0;
  uint64_t done_ = 0;
  std::vector<MappedBuffer> mapped_inputs_;
  std::vector<MappedBuffer> mapped_outputs_;
};

}  // namespace plait::shm
