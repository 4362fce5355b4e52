// This rank's view of the shared segment, and the waking of ranks that sleep on it.
//
// A sleeper sets its bit, and then looks for work once more. A writer writes, and then looks at the
// bits. With a full fence in the middle of each, at least one of the two sees the other. A writer
// that sees a bit clears it and rings that rank's doorbell.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <utility>

#include "plugins/shm/attach.h"
#include "plugins/shm/copy.h"
#include "plugins/shm/layout.h"

namespace plait::shm {

class Segment {
 public:
  Segment(int rank, const Layout& layout, Attachment& attachment)
      : rank_(rank),
        size_(static_cast<int>(attachment.contacts.size())),
        layout_(layout),
        memory_(std::move(attachment.segment)),
        doorbell_(std::move(attachment.doorbell)) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Layout& layout() const { return layout_; }

  Area& area(int rank) const { return *reinterpret_cast<Area*>(AreaStart(rank)); }
  Bytes own_area() const { return {AreaStart(rank_), layout_.area_bytes}; }
  Cell& cell(int rank, uint64_t call) const { return area(rank).cells[call % Area::kCells]; }
  std::byte* slot(int rank, uint64_t piece) const {
    return AreaStart(rank) + layout_.slots_start + piece % Layout::kSlots * Layout::kSlotBytes;
  }
  Fifo& fifo(int from, int to) const {
    return *reinterpret_cast<Fifo*>(AreaStart(to) + layout_.fifos_start +
                                    from * layout_.fifo_bytes);
  }

  // These note that this rank has written something that another may be waiting for.
  void MarkForWake(int rank) {
    marked_[rank / 64] |= uint64_t{1} << (rank % 64);
    any_marked_ = true;
  }
  void MarkAllForWake() {
    marked_.fill(UINT64_MAX);
    any_marked_ = true;
  }
  // Wakes the marked ranks that sleep.
  void WakeMarked() {
    if (!any_marked_) return;
    Fence(std::memory_order_seq_cst);
    if (size_ > 64 || sleepers().bits[0].load(std::memory_order_relaxed) != 0) WakeSleepers();
    marked_ = {};
    any_marked_ = false;
  }

  // Whether this rank has asked to be woken, and nobody has done so yet.
  bool Armed() const {
    // First, or a writer could clear the bit and ring in between, and the ring would be lost.
    doorbell_.Clear();
    return (sleepers().bits[rank_ / 64].load() >> (rank_ % 64) & 1) != 0;
  }

  void Arm() {
    sleepers().bits[rank_ / 64].fetch_or(uint64_t{1} << (rank_ % 64));
    Fence(std::memory_order_seq_cst);
  }

  int doorbell() const { return doorbell_.socket.get(); }

 private:
  std::byte* AreaStart(int rank) const {
    return memory_.get() + sizeof(Sleepers) + rank * layout_.area_bytes;
  }
  Sleepers& sleepers() const { return *reinterpret_cast<Sleepers*>(memory_.get()); }
  [[gnu::noinline]] void WakeSleepers() {
    marked_[rank_ / 64] &= ~(uint64_t{1} << (rank_ % 64));
    for (int word = 0; word * 64 < size_; ++word) {
      Atomic<uint64_t>& bits = sleepers().bits[word];
      uint64_t asleep = bits.load(std::memory_order_relaxed) & marked_[word];
      if (asleep == 0) continue;
      for (asleep &= bits.fetch_and(~asleep); asleep != 0; asleep &= asleep - 1) {
        doorbell_.Ring(word * 64 + std::countr_zero(asleep));
      }
    }
  }

  int rank_;
  int size_;
  Layout layout_;
  std::shared_ptr<std::byte> memory_;
  Doorbell doorbell_;
  std::array<uint64_t, kMaxRanks / 64> marked_{};
  bool any_marked_ = false;
};

}  // namespace plait::shm
