// What small and large collectives share.
#include "plugins/shm/collectives.h"

#include <cstdio>
#include <utility>

namespace plait::shm {

Collectives::Collectives(Segment& segment, const Tree& tree, PeerMemory& peers,
                         const Settings& settings)
    : segment_(segment),
      tree_(tree),
      rank_(segment.rank()),
      size_(segment.size()),
      flat_(tree.flat()),
      settings_(settings),
      reduction_(size_),
      sources_(size_),
      parent_(*tree.PathOf(rank_).front().node),
      relayed_node_(tree.RelayedBy(rank_)),
      large_(segment, tree, peers, reduction_, settings) {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) others_.push_back(&segment.area(rank));
  }
}

// If this rank went ahead in its last call, no later call is left to report a mismatch in it.
Collectives::~Collectives() {
  if (broken_ || agreed_ == calls_) return;
  for (int rank = 0; rank < size_; ++rank) {
    const Cell& cell = CellOf(rank);
    if (cell.sequence.load(std::memory_order_acquire) != calls_ ||
        Same(cell.fingerprint, fingerprints_[calls_ % 2])) {
      continue;
    }
    std::array<char, 160> warning{};
    std::snprintf(warning.data(), warning.size(),
                  "ranks %d and %d disagreed on a group's last collective, in which rank %d only "
                  "sent; use check=strict to see their calls",
                  rank_, rank, rank_);
    host->log(PLAIT_LOG_WARNING, warning.data());
    break;
  }
}

// Call N reuses the cell of call N - 4, which is free. This rank has seen every other start N - 2,
// so they have finished N - 3, and even a rank that goes ahead has read N - 4's cells by then.
void Collectives::PublishCell(Cell& cell, const plait_task& task) {
  const plait_fingerprint fingerprint = *task.fingerprint;
  const uint64_t call = ++calls_;
  fingerprints_[call % 2] = fingerprint;
  cell.fingerprint = fingerprint;
  cell.sequence.store(call, std::memory_order_release);
  flat_ ? segment_.MarkAllForWake() : MarkReadersForWake(parent_);
}

void Collectives::StartLarge(const plait_task& task) {
  task_ = &task;
  state_ = State::kLarge;  // Already, so that an exception fails the task.
  advance_ = [](Collectives& self) { return self.AdvanceLarge(); };
  large_.Offer(Plan(task, core::kKinds[task.kind], size_), calls_ + 1, NextCell().buffers);
  PublishCell(NextCell(), task);
  AdvanceLarge();
}

bool Collectives::AdvanceLarge() {
  bool moved = false;
  if (agreed_ < calls_) {
    moved = large_.FillEarly();
    if (!(flat_ ? CompareFingerprints(calls_) : AgreeOverTree())) {
      return moved || state_ == State::kIdle;
    }
    large_.Begin(TermsOf(tree_.root()));
    moved = true;
  }
  if (!large_.Advance()) return moved;
  if (const int peer = large_.aborted_peer(); peer >= 0) {
    Fail(PLAIT_ERROR_PEER_LOST, "a rank aborted the collective while its buffers were being read",
         peer);
  } else if (large_.finished()) {
    Finish();
  }
  return true;
}

// Whether every rank has started the calls up to this one, and with the same fingerprints.
bool Collectives::CompareFingerprints(uint64_t call) {
  for (uint64_t next = agreed_ + 1; next <= call; agreed_ = next++) {
    const plait_fingerprint& own = fingerprints_[next % 2];
    for (const Area* const& other : std::span(others_).subspan(std::exchange(compared_, 0))) {
      const Cell& cell = other->cells[next % Area::kCells];
      // So that the second line of a payload is not a second trip.
      if (next == calls_) __builtin_prefetch(reinterpret_cast<const std::byte*>(&cell) + 64);
      const bool started = cell.sequence.load(std::memory_order_acquire) == next;
      if (started && Same(cell.fingerprint, own)) [[likely]] {
        continue;
      }
      compared_ = &other - others_.data();
      if (started) FailWithMismatch(next);
      return false;
    }
  }
  return true;
}

void Collectives::FailWithMismatch(uint64_t call) {
  broken_ = true;
  const int peer = static_cast<int>(compared_) + (std::cmp_less(compared_, rank_) ? 0 : 1);
  const plait_outcome outcome{.struct_size = sizeof(plait_outcome),
                              .status = PLAIT_ERROR_MISMATCH,
                              .peer = peer,
                              .peer_fingerprint = &segment_.cell(peer, call).fingerprint,
                              .own_fingerprint = &fingerprints_[call % 2]};
  Finish(&outcome);
}

void Collectives::Finish(const plait_outcome* outcome) {
  if (state_ == State::kLarge) large_.Unmap();
  state_ = State::kIdle;
  host->complete(task_, outcome);
}

void Collectives::Fail(plait_status status, const char* why, int culprit) {
  broken_ = true;
  if (state_ == State::kIdle) return;
  // Before the caller can change its buffers. Pairs with the fence in Stripe::FindAborted.
  segment_.area(rank_).aborted.store(1, std::memory_order_relaxed);
  Fence(std::memory_order_seq_cst);
  const plait_outcome outcome{
      .struct_size = sizeof(plait_outcome), .status = status, .peer = culprit, .message = why};
  Finish(&outcome);
}

}  // namespace plait::shm
