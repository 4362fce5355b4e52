// The mapped route. Each rank reads its blocks straight from the senders' inputs, and writes a
// shared result straight into every output. The counters take all of it for one piece, and nobody
// leaves until all are done.
#include <ranges>

#include "plugins/shm/stripe.h"

namespace plait::shm {

bool Stripe::StepMapped() {
  if (processed_ == pieces_) return finished_ = AllPassed(&Counters::done, 0);
  if (call_.plan.Receives(rank_)) ProcessMapped((first_ + processed_) * call_.chunk_bytes);
  if (FindAborted(std::views::iota(0, size_))) return true;
  if (++processed_ == pieces_) Publish(CountersOf(rank_).done, ++done_);
  return true;
}

void Stripe::ProcessMapped(uint64_t start) {
  const Plan& plan = call_.plan;
  const ConstBytes own = plan.BlockFor(rank_);
  const auto source = [&](int sender) {
    return (sender == rank_ ? own.data() : call_.MappedBlock(sender, rank_)) + start;
  };

  if (!plan.reduces()) {
    // Starting from different senders spreads the load on their memory.
    for (int step = 0; step < size_; ++step) {
      const int sender = (rank_ + step) % size_;
      const Bytes part = Part(plan.BlockFrom(sender), start, call_.chunk_bytes);
      if (plan.Sends(sender) && !part.empty()) call_.copy.Write(part, source(sender));
    }
    return;
  }
  const uint64_t bytes = Part(own, start, call_.chunk_bytes).size();
  if (bytes == 0) return;
  size_t outputs = 0;
  for (int rank = 0; rank < size_; ++rank) {
    sources_[rank] = source(rank);
    if (const MappedBuffer& output = call_.mapped_outputs[rank]) {
      targets_[outputs++] = output.get() + rank_ * call_.longest_block + start;
    }
  }
  if (plan.HasOutput(rank_)) targets_[outputs++] = plan.BlockFrom(rank_).data() + start;
  call_.reduction.InOnePass(sources_.data(), {targets_.data(), outputs}, bytes);
}

}  // namespace plait::shm
