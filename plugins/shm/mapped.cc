// The mapped route. Each rank reads its blocks straight from the senders' inputs, and writes a
// shared result straight into every output. It counts as one piece, and nobody leaves until all are
// done.
#include "plugins/shm/collectives.h"

namespace plait::shm {
namespace {

// Bounds one call of progress.
constexpr uint64_t kBytesPerStep = 4 * kMiB;

}  // namespace

void Collectives::MapBuffers() {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    const Cell::Buffers& buffers = CellOf(rank).buffers;
    if (plan_.Receives(rank_)) mapped_inputs_[rank] = peers_.Map(rank, buffers.input);
    const bool in_place = plan_.shares_result() && buffers.output == buffers.input;
    mapped_outputs_[rank] = in_place ? mapped_inputs_[rank] : peers_.Map(rank, buffers.output);
  }
  chunk_bytes_ = RoundUp(kBytesPerStep / size_, 64);
}

void Collectives::UnmapBuffers() {
  std::ranges::fill(mapped_inputs_, nullptr);
  std::ranges::fill(mapped_outputs_, nullptr);
}

bool Collectives::AdvanceMapped() {
  const bool working = processed_ < pieces_;
  if (working) {
    if (plan_.Receives(rank_)) ProcessMapped(processed_ * chunk_bytes_, chunk_bytes_);
    // A rank that has aborted may have overwritten the input that was just read.
    Fence(std::memory_order_acquire);
    for (int rank = 0; rank < size_; ++rank) {
      if (segment_.area(rank).counters.aborted.load(std::memory_order_relaxed) == 0) continue;
      Fail(PLAIT_ERROR_PEER_LOST, "a rank aborted the collective while its buffers were being read",
           rank);
      return true;
    }
    if (++processed_ < pieces_) return true;
    Publish(&Counters::done, ++first_piece_);
  }
  if (!AllReached(&Counters::done, first_piece_)) return working;
  Finish();
  return true;
}

void Collectives::ProcessMapped(uint64_t start, uint64_t bytes) {
  const ConstBytes own = plan_.BlockFor(rank_);
  const auto source = [&](int sender) -> const std::byte* {
    if (sender == rank_) return own.data() + start;
    uint64_t block_start = 0;
    if (plan_.task().input_offsets != nullptr) {
      block_start = CellOf(sender).buffers.block_starts[rank_];
    } else if (plan_.scatters()) {
      block_start = rank_ * longest_block_;
    }
    return mapped_inputs_[sender].get() + block_start + start;
  };

  if (!plan_.reduces()) {
    // Starting from different senders spreads the load on their memory.
    for (int step = 0; step < size_; ++step) {
      const int sender = (rank_ + step) % size_;
      const Bytes part = Part(plan_.BlockFrom(sender), start, bytes);
      if (plan_.Sends(sender) && !part.empty()) settings_.copy.Write(part, source(sender));
    }
    return;
  }
  bytes = Part(own, start, bytes).size();
  if (bytes == 0) return;
  uint32_t outputs = 0;
  for (int rank = 0; rank < size_; ++rank) {
    sources_[rank] = source(rank);
    if (mapped_outputs_[rank]) {
      targets_[outputs++] = mapped_outputs_[rank].get() + rank_ * longest_block_ + start;
    }
  }
  if (plan_.HasOutput(rank_)) targets_[outputs++] = plan_.BlockFrom(rank_).data() + start;
  Reduce(outputs, bytes);
}

}  // namespace plait::shm
