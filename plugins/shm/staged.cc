// The staged route. Each piece goes through up to three stages, and several are under way at once:
//
// 1. Fill: a sender copies a chunk of each block into its own slot. Once the ranks have agreed,
//    it keeps its block for itself, unless that is to be reduced.
// 2. Process: a receiver copies or reduces its chunk from every sender's slot. A shared result
//    overwrites one of those chunks, so that its cache lines move between cores only twice.
// 3. Drain: the ranks that have an output copy the shared results out.
#include "plugins/shm/copy.h"
#include "plugins/shm/stripe.h"

namespace plait::shm {

bool Stripe::StepStaged() {
  if (!TryDrain() && !TryKeep() && !TryFill() && !TryProcess()) return false;
  finished_ = done_ == pieces_;
  return true;
}

bool Stripe::TryFill() {
  const Plan& plan = call_.plan;
  if (filled_ == pieces_ || filled_ >= processed_ + 2 || !plan.Sends(rank_)) return false;
  // The slot's last piece may be an earlier call's, and then the subtraction wraps around.
  if (earlier_ + filled_ >= Layout::kSlots &&
      !AllPassed(&Counters::done, filled_ - Layout::kSlots)) {
    return false;
  }
  const auto fill = [&](int receiver, ConstBytes block, Readers readers) {
    const ConstBytes part = ChunkOf(block, filled_);
    call_.copy.Write({Chunk(rank_, receiver, filled_), part.size()}, part.data(),
                     readers == Readers::kSeveral);
  };
  if (plan.scatters()) {
    for (int receiver = 0; receiver < size_; ++receiver) {
      if (receiver == rank_) continue;
      fill(receiver, plan.BlockFor(receiver),
           CarrierFor(receiver) == rank_ ? plan.readers() : Readers::kOne);
    }
  } else if (size_ > 1 && (plan.task().kind != PLAIT_GATHER || !plan.HasOutput(rank_))) {
    fill(rank_, plan.input(), plan.readers());
  }
  Publish(CountersOf(rank_).filled, ++filled_);
  return true;
}

// This needs no other rank, and the chunk is still in cache from the fill. It comes before the
// piece is processed, since the steps are tried in that order.
bool Stripe::TryKeep() {
  const Plan& plan = call_.plan;
  if (kept_ == filled_ || plan.reduces() || !plan.HasOutput(rank_)) return false;
  call_.copy.Write(ChunkOf(plan.BlockFrom(rank_), kept_),
                   ChunkOf(plan.BlockFor(rank_), kept_).data(), call_.bypasses_caches);
  ++kept_;
  return true;
}

bool Stripe::TryProcess() {
  const Plan& plan = call_.plan;
  // A sender's own piece goes out first: in place, processing may overwrite it.
  if (processed_ == pieces_ || (plan.Sends(rank_) && processed_ == filled_)) return false;
  const bool receives = plan.Receives(rank_);
  for (int sender = 0; receives && sender < size_; ++sender) {
    if (plan.Sends(sender) && !Passed(CountersOf(sender).filled, processed_)) return false;
  }
  if (receives) plan.reduces() ? ReducePiece() : CopyPiece();
  ++processed_;
  if (!plan.shares_result()) done_ = processed_;
  Publish(plan.shares_result() ? CountersOf(rank_).processed : CountersOf(rank_).done, processed_);
  return true;
}

void Stripe::CopyPiece() {
  const Plan& plan = call_.plan;
  for (int sender = plan.first_sender(); sender <= plan.last_sender(); ++sender) {
    if (sender == rank_) continue;
    call_.copy.Read(ChunkOf(plan.BlockFrom(sender), processed_), Chunk(sender, rank_, processed_),
                    plan.readers(), call_.bypasses_caches);
  }
}

void Stripe::ReducePiece() {
  const Plan& plan = call_.plan;
  const ConstBytes own = ChunkOf(plan.BlockFor(rank_), processed_);
  for (int sender = 0; sender < size_; ++sender) {
    sources_[sender] = sender == rank_ ? own.data() : Chunk(sender, rank_, processed_);
  }
  const int carrier = plan.shares_result() ? CarrierFor(rank_) : rank_;
  size_t outputs = 0;
  if (plan.HasOutput(rank_))
    targets_[outputs++] = ChunkOf(plan.BlockFrom(rank_), processed_).data();
  if (carrier != rank_) targets_[outputs++] = Chunk(carrier, rank_, processed_);
  call_.reduction.InOnePass(sources_.data(), {targets_.data(), outputs}, own.size());
  for (int sender = 0; sender < size_; ++sender) {
    if (sender == rank_ || sender == carrier) continue;
    call_.copy.DirtyLines({Chunk(sender, rank_, processed_), own.size()});
  }
}

bool Stripe::TryDrain() {
  const Plan& plan = call_.plan;
  if (done_ == processed_) return false;
  if (plan.HasOutput(rank_)) {
    if (!AllPassed(&Counters::processed, done_)) return false;
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == rank_) continue;
      const Bytes target = ChunkOf(plan.BlockFrom(owner), done_);
      std::byte* const chunk = Chunk(CarrierFor(owner), owner, done_);
      size_ == 2 ? call_.copy.ReadAndReclaim(target, chunk)
                 : call_.copy.Read(target, chunk, plan.readers());
    }
  }
  Publish(CountersOf(rank_).done, ++done_);
  return true;
}

}  // namespace plait::shm
