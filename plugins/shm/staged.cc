// The staged route. Each piece goes through up to three stages, and several are under way at once:
//
// 1. Fill: a sender copies a chunk of each block into its own slot.
// 2. Process: a receiver copies or reduces its chunk from every sender's slot. A shared result
//    overwrites one of those chunks, so that its cache lines move between cores only twice.
// 3. Drain: the ranks that have an output copy the shared results out.
#include "plugins/shm/collectives.h"
#include "plugins/shm/copy.h"

namespace plait::shm {
namespace {

// Bounds one call of progress.
constexpr int kStepsPerCall = 8;
// An output of more chunks, which is 16 level-2 caches, would not stay in any cache.
constexpr uint64_t kChunksInCache = 128;

}  // namespace

void Collectives::PlanPieces() {
  const uint64_t slot = segment_.layout().slot_bytes;
  longest_block_ = plan_.LongestBlock();
  chunk_bytes_ = std::min(settings_.chunk_bytes, plan_.scatters() ? slot / size_ / 64 * 64 : slot);
  // In an alltoallv, another rank's longer block may add more.
  pieces_ = std::max<uint64_t>(1, (longest_block_ + chunk_bytes_ - 1) / chunk_bytes_);
  filled_ = processed_ = done_ = 0;
}

std::byte* Collectives::Chunk(int sender, int receiver, uint64_t piece) const {
  return segment_.slot(sender, first_piece_ + piece) +
         (plan_.scatters() ? receiver * chunk_bytes_ : 0);
}

bool Collectives::AdvanceStaged() {
  int steps = 0;
  while (steps < kStepsPerCall && (TryDrain() || TryFill() || TryProcess())) ++steps;
  if (done_ < pieces_) return steps > 0;
  first_piece_ += pieces_;
  Finish();
  return true;
}

bool Collectives::TryFill() {
  if (filled_ == pieces_ || filled_ >= processed_ + 2 || !plan_.Sends(rank_)) return false;
  const uint64_t piece = first_piece_ + filled_;
  if (piece >= Layout::kSlots && !AllReached(&Counters::done, piece - Layout::kSlots + 1)) {
    return false;
  }
  const auto fill = [&](int receiver, ConstBytes block, Readers readers) {
    const ConstBytes part = ChunkOf(block, filled_);
    settings_.copy.Write({Chunk(rank_, receiver, filled_), part.size()}, part.data(),
                         readers == Readers::kSeveral);
  };
  if (plan_.scatters()) {
    for (int receiver = 0; receiver < size_; ++receiver) {
      if (receiver == rank_) continue;
      fill(receiver, plan_.BlockFor(receiver),
           CarrierFor(receiver) == rank_ ? plan_.readers() : Readers::kOne);
    }
  } else if (size_ > 1 && (plan_.task().kind != PLAIT_GATHER || !plan_.HasOutput(rank_))) {
    fill(rank_, plan_.input(), plan_.readers());
  }
  Publish(&Counters::filled, first_piece_ + ++filled_);
  return true;
}

bool Collectives::TryProcess() {
  // A sender's own piece goes out first: in place, processing may overwrite it.
  if (processed_ == pieces_ || (plan_.Sends(rank_) && processed_ == filled_)) return false;
  const bool receives = plan_.Receives(rank_);
  for (int sender = 0; receives && sender < size_; ++sender) {
    if (plan_.Sends(sender) && segment_.area(sender).counters.filled.load(
                                   std::memory_order_acquire) <= first_piece_ + processed_) {
      return false;
    }
  }
  if (receives) plan_.reduces() ? ReducePiece() : CopyPiece();
  ++processed_;
  if (!plan_.shares_result()) done_ = processed_;
  Publish(plan_.shares_result() ? &Counters::processed : &Counters::done,
          first_piece_ + processed_);
  return true;
}

void Collectives::CopyPiece() {
  const uint64_t senders = plan_.last_sender() - plan_.first_sender() + 1;
  const bool non_temporal = longest_block_ * senders >= kChunksInCache * settings_.chunk_bytes;
  for (int sender = plan_.first_sender(); sender <= plan_.last_sender(); ++sender) {
    const Bytes target = ChunkOf(plan_.BlockFrom(sender), processed_);
    if (sender == rank_) {
      settings_.copy.Write(target, ChunkOf(plan_.BlockFor(rank_), processed_).data(), non_temporal);
    } else {
      settings_.copy.Read(target, Chunk(sender, rank_, processed_), plan_.readers(), non_temporal);
    }
  }
}

void Collectives::ReducePiece() {
  const ConstBytes own = ChunkOf(plan_.BlockFor(rank_), processed_);
  for (int sender = 0; sender < size_; ++sender) {
    sources_[sender] = sender == rank_ ? own.data() : Chunk(sender, rank_, processed_);
  }
  const int carrier = plan_.shares_result() ? CarrierFor(rank_) : rank_;
  uint32_t outputs = 0;
  if (plan_.HasOutput(rank_))
    targets_[outputs++] = ChunkOf(plan_.BlockFrom(rank_), processed_).data();
  if (carrier != rank_) targets_[outputs++] = Chunk(carrier, rank_, processed_);
  Reduce(outputs, own.size());
  for (int sender = 0; sender < size_; ++sender) {
    if (sender != rank_ && sender != carrier)
      settings_.copy.DirtyLines({Chunk(sender, rank_, processed_), own.size()});
  }
}

bool Collectives::TryDrain() {
  if (done_ == processed_) return false;
  if (plan_.HasOutput(rank_)) {
    if (!AllReached(&Counters::processed, first_piece_ + done_ + 1)) return false;
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == rank_) continue;
      const Bytes target = ChunkOf(plan_.BlockFrom(owner), done_);
      std::byte* const chunk = Chunk(CarrierFor(owner), owner, done_);
      size_ == 2 ? settings_.copy.ReadAndReclaim(target, chunk)
                 : settings_.copy.Read(target, chunk, plan_.readers());
    }
  }
  Publish(&Counters::done, first_piece_ + ++done_);
  return true;
}

}  // namespace plait::shm
