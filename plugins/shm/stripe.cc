// What the routes share.
#include "plugins/shm/stripe.h"

namespace plait::shm {

const std::byte* LargeCall::MappedBlock(int sender, int receiver) const {
  const std::byte* const input = mapped_inputs[sender].get();
  if (plan.task().input_offsets != nullptr) {
    return input + segment.cell(sender, number).buffers.block_starts[receiver];
  }
  return input + (plan.scatters() ? receiver * longest_block : 0);
}

Stripe::Stripe(const LargeCall& call, int index)
    : call_(call),
      index_(index),
      rank_(call.segment.rank()),
      size_(call.segment.size()),
      sources_(size_),
      targets_(size_) {}

void Stripe::Reset() {
  earlier_ += done_;
  filled_ = kept_ = processed_ = done_ = 0;
  finished_ = false;
  if (call_.tree.flat()) return;
  reduced_ = {};
  copied_ = {};
}

bool Stripe::Step() {
  if (finished_ || aborted_peer_ >= 0) return false;
  if (call_.route == Route::kStaged) return StepStaged();
  return call_.route == Route::kMapped ? StepMapped() : StepTree();
}

bool Stripe::AllPassed(Counter Counters::* stage, uint64_t piece) const {
  for (int rank = 0; rank < size_; ++rank) {
    if (!Passed(CountersOf(rank).*stage, piece)) return false;
  }
  return true;
}

}  // namespace plait::shm
