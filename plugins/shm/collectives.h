// The collectives, one at a time. A rank starts each by publishing a cell with the call's
// fingerprint, which must be the same as every other rank's. A small payload travels in the cell
// (inline.cc), and a large one follows it (large.h).
//
// If the tree is flat, each rank reads all the other cells, and computes its own result. A rank
// that only sends then goes ahead: it returns at once, and compares this call during its next.
// Otherwise the cells are combined up the tree (relay.cc), and each rank reads only the root's
// children.
//
// Every route reduces in the tree's order, so neither the route nor the size affects the bits.
#pragma once

#include <array>
#include <vector>

#include "plugins/shm/large.h"

namespace plait::shm {

class Collectives {
 public:
  struct Settings : Large::Settings {
    uint64_t inline_bytes;
    bool strict;  // No rank goes ahead.
  };

  Collectives(Segment& segment, const Tree& tree, PeerMemory& peers, const Settings& settings);
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  ~Collectives();

  static bool Supports(plait_kind kind);
  void Start(const plait_task& task);
  // Returns whether anything happened.
  bool Progress() { return state_ != State::kIdle && advance_(*this); }
  // Fails the current collective, if any. None can run after that.
  [[gnu::noinline]] void Fail(plait_status status, const char* why, int culprit = -1);

 private:
  enum class State : uint8_t { kIdle, kInline, kLarge };

  // collectives.cc
  Cell& CellOf(int rank) const { return segment_.cell(rank, calls_); }
  Cell& NextCell() const { return segment_.cell(rank_, calls_ + 1); }
  void PublishCell(Cell& cell, const plait_task& task);
  [[gnu::noinline]] void StartLarge(const plait_task& task);
  bool AdvanceLarge();
  bool CompareFingerprints(uint64_t call);
  [[gnu::cold, gnu::noinline]] void FailWithMismatch(uint64_t call);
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

  // relay.cc
  enum class Children : uint8_t { kAwaited, kAgree, kDisagree };
  Cell& CellOf(const Tree::Child& child) const;
  [[gnu::noinline]] bool AgreeOverTree();
  Children CompareChildren(const Tree::Node& node);
  void Relay(bool agreed);
  void MarkReadersForWake(const Tree::Node& parent);
  Cell::Terms TermsOf(const Tree::Node& node) const;
  [[gnu::noinline]] void ReduceChildren(const Tree::Node& node, int receiver, Bytes output) const;

  Segment& segment_;
  const Tree& tree_;
  const int rank_;
  const int size_;
  const bool flat_;
  const Settings settings_;
  std::vector<const Area*> others_;
  uint64_t calls_ = 0;
  uint64_t agreed_ = 0;  // The last call that this rank has compared with every other's.
  size_t compared_ = 0;  // How many of `others_` it has compared the next call with.
  // Of this call and the one before. Reading them back from the cell could miss the cache.
  std::array<plait_fingerprint, 2> fingerprints_{};
  bool broken_ = false;

  const plait_task* task_ = nullptr;
  State state_ = State::kIdle;
  bool (*advance_)(Collectives& self) = nullptr;
  Reduction reduction_;
  std::vector<const void*> sources_;

  const Tree::Node& parent_;
  const Tree::Node* const relayed_node_;
  uint64_t relayed_ = 0;  // The last call for which this rank has published that node's cell.
  Large large_;
};

}  // namespace plait::shm
