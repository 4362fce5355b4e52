// What the routes share.
#include "plugins/shm/collectives.h"

#include <cstdio>

namespace plait::shm {
namespace {

bool Same(const plait_fingerprint& a, const plait_fingerprint& b) {
  return std::memcmp(&a, &b, sizeof(a)) == 0;
}

}  // namespace

Collectives::Collectives(Segment& segment, PeerMemory& peers, const Settings& settings)
    : segment_(segment),
      peers_(peers),
      rank_(segment.rank()),
      size_(segment.size()),
      settings_(settings),
      sources_(size_),
      targets_(size_),
      mapped_inputs_(size_),
      mapped_outputs_(size_) {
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
  segment_.MarkAllForWake();
}

void Collectives::StartLarge(const plait_task& task) {
  task_ = &task;
  route_ = Route::kUndecided;  // Already, so that an exception fails the task.
  plan_ = Plan(task, core::kKinds[task.kind], size_);
  Cell& cell = CellOf(rank_, calls_ + 1);
  DescribeBuffers(cell.buffers);
  PlanPieces();
  // A rank with ordinary buffers knows the route already, and fills slots before the others come.
  route_ = cell.buffers.mapped != 0 ? Route::kUndecided : Route::kStaged;
  advance_ = [](Collectives& self) { return self.AdvanceLarge(); };
  PublishCell(cell, task);
  AdvanceLarge();
}

void Collectives::DescribeBuffers(Cell::Buffers& buffers) const {
  const auto* input = static_cast<const std::byte*>(plan_.task().input);
  uint64_t input_bytes = 0;
  for (int receiver = 0; receiver < size_; ++receiver) {
    const ConstBytes block = plan_.BlockFor(receiver);
    const uint64_t start = block.empty() ? 0 : block.data() - input;
    if (plan_.task().input_offsets != nullptr) buffers.block_starts[receiver] = start;
    input_bytes = std::max(input_bytes, start + block.size());
  }
  const Bytes shared_output = plan_.shares_result() ? plan_.output() : Bytes();
  buffers.input = Locate(input, input_bytes);
  const bool in_place = shared_output.data() == input && shared_output.size() == input_bytes;
  buffers.output = in_place ? buffers.input : Locate(shared_output.data(), shared_output.size());
  buffers.mapped =
      static_cast<uint64_t>((input_bytes == 0 || buffers.input.allocation_bytes != 0) &&
                            (shared_output.empty() || buffers.output.allocation_bytes != 0));
  buffers.longest_block = plan_.LongestBlock();
}

bool Collectives::AdvanceLarge() {
  bool moved = false;
  if (agreed_ < calls_) {
    while (route_ == Route::kStaged && TryFill()) moved = true;
    if (!CompareFingerprints(calls_)) return moved || route_ == Route::kIdle;
    ChooseRoute();
    moved = true;
  }
  return (route_ == Route::kMapped ? AdvanceMapped() : AdvanceStaged()) || moved;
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
                              .peer_fingerprint = &CellOf(peer, call).fingerprint,
                              .own_fingerprint = &fingerprints_[call % 2]};
  Finish(&outcome);
}

void Collectives::ChooseRoute() {
  bool mapped = true;
  for (int rank = 0; rank < size_; ++rank) {
    const Cell::Buffers& buffers = CellOf(rank).buffers;
    mapped &= buffers.mapped != 0;
    longest_block_ = std::max(longest_block_, buffers.longest_block);
  }
  route_ = mapped ? Route::kMapped : Route::kStaged;
  if (mapped) MapBuffers();
  pieces_ = std::max<uint64_t>(1, (longest_block_ + chunk_bytes_ - 1) / chunk_bytes_);
}

// From `sources_` into the first of `targets_`.
void Collectives::Reduce(uint32_t output_count, uint64_t bytes) {
  const plait_task& task = *task_;
  kernel_(sources_.data(), size_, targets_.data(), output_count,
          bytes >> std::countr_zero(task.element_bytes),
          task.reduction == PLAIT_AVERAGE ? size_ : 1, task.scale);
}

bool Collectives::AllReached(Counter counter, uint64_t target) const {
  for (int rank = 0; rank < size_; ++rank) {
    if ((segment_.area(rank).counters.*counter).load(std::memory_order_acquire) < target) {
      return false;
    }
  }
  return true;
}

void Collectives::Publish(Counter counter, uint64_t value) {
  (segment_.area(rank_).counters.*counter).store(value, std::memory_order_release);
  segment_.MarkAllForWake();
}

void Collectives::Finish(const plait_outcome* outcome) {
  if (route_ == Route::kMapped) UnmapBuffers();
  route_ = Route::kIdle;
  host->complete(task_, outcome);
}

void Collectives::Fail(plait_status status, const char* why, int culprit) {
  broken_ = true;
  if (route_ == Route::kIdle) return;
  // Before the caller can change its buffers. Pairs with the fence in AdvanceMapped.
  segment_.area(rank_).counters.aborted.store(1, std::memory_order_relaxed);
  Fence(std::memory_order_seq_cst);
  const plait_outcome outcome{
      .struct_size = sizeof(plait_outcome), .status = status, .peer = culprit, .message = why};
  Finish(&outcome);
}

}  // namespace plait::shm
