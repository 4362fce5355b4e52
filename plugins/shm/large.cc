#include "plugins/shm/large.h"

#include <algorithm>

namespace plait::shm {
namespace {

// These bound one call of progress. Calling on threads takes microseconds, so they do more.
constexpr int kStepsPerCall = 8;
constexpr int kStepsPerThread = 96;
// A thread whose stripe waits for a peer polls for about as long as a few of that peer's steps.
constexpr int kPollsPerThread = 2048;
// An output of more chunks, which is 16 level-2 caches, would not stay in any cache.
constexpr uint64_t kChunksInCache = 128;
// Less work than this many chunks is not worth waking a thread for.
constexpr uint64_t kChunksPerStripe = 8;
// Stripes divide the slots, but not into smaller chunks than this.
constexpr uint64_t kLeastStripedChunk = 16 * kKiB;

uint64_t CeilDivide(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit; }

}  // namespace

Large::Large(Segment& segment, const Tree& tree, PeerMemory& peers, const Reduction& reduction,
             const Settings& settings)
    : segment_(segment),
      peers_(peers),
      settings_(settings),
      call_{segment, tree, tree.PathOf(segment.rank()), reduction, settings.copy} {
  call_.mapped_inputs.resize(segment.size());
  call_.mapped_outputs.resize(segment.size());
  stripes_.reserve(Area::kStripes);
  for (int index = 0; index < Area::kStripes; ++index) stripes_.emplace_back(call_, index);
}

void Large::Offer(const Plan& plan, uint64_t number, Cell::Buffers& buffers) {
  for (Stripe& stripe : used()) stripe.Reset();
  const bool was_striped = used_ > 1;
  call_.plan = plan;
  call_.number = number;
  buffers.terms.longest_block = plan.LongestBlock();
  buffers.terms.stripes = StripesWanted(buffers.terms.longest_block);
  LocateBuffers(buffers);
  // With ordinary buffers and one stripe, a rank knows the route and the slots' layout already.
  // After several stripes, the first one's counters do not tell when the slots are free.
  Divide(buffers.terms);
  fills_early_ = call_.route == Route::kStaged && buffers.terms.stripes == 1 && !was_striped;
}

void Large::LocateBuffers(Cell::Buffers& buffers) const {
  const Plan& plan = call_.plan;
  const auto* input = static_cast<const std::byte*>(plan.task().input);
  uint64_t input_bytes = 0;
  for (int receiver = 0; receiver < segment_.size(); ++receiver) {
    const ConstBytes block = plan.BlockFor(receiver);
    const uint64_t start = block.empty() ? 0 : block.data() - input;
    if (plan.task().input_offsets != nullptr) buffers.block_starts[receiver] = start;
    input_bytes = std::max(input_bytes, start + block.size());
  }
  const Bytes shared_output = plan.shares_result() ? plan.output() : Bytes();
  buffers.input = Locate(input, input_bytes);
  const bool in_place = shared_output.data() == input && shared_output.size() == input_bytes;
  buffers.output = in_place ? buffers.input : Locate(shared_output.data(), shared_output.size());
  buffers.terms.mapped = (input_bytes == 0 || buffers.input.allocation_bytes != 0) &&
                         (shared_output.empty() || buffers.output.allocation_bytes != 0);
}

uint32_t Large::StripesWanted(uint64_t longest_block) const {
  const uint64_t worth =
      longest_block * call_.plan.blocks() / (kChunksPerStripe * settings_.chunk_bytes);
  if (worth < 2) return 1;
  return std::min<uint64_t>({worth, shm_host->threads(settings_.threads), Area::kStripes});
}

void Large::Divide(const Cell::Terms& terms) {
  const Plan& plan = call_.plan;
  const uint64_t ranks = segment_.size();
  call_.mapped = terms.mapped;
  call_.longest_block = terms.longest_block;
  call_.bypasses_caches = terms.longest_block * (plan.last_sender() - plan.first_sender() + 1) >=
                          kChunksInCache * settings_.chunk_bytes;
  uint64_t chunk = settings_.chunk_bytes;
  uint64_t chunks_in_slot = plan.scatters() ? ranks : 1;
  if (plan.reduces() && !call_.tree.flat()) {
    call_.route = Route::kTree;
    // A whole piece is as large as two ranks would make it, but a chunk is at least a page.
    chunk = std::min({chunk, std::max(2 * chunk / ranks, kPage), RoundUp(terms.longest_block, 64)});
    chunks_in_slot += call_.tree.most_held() * (call_.reduction.widening() + 1);
  } else if (terms.mapped) {
    call_.route = Route::kMapped;
    chunk = RoundUp(kChunksPerStripe * chunk / ranks, 64);
    chunks_in_slot = 0;
  } else {
    call_.route = Route::kStaged;
  }

  // Most calls have one stripe and room to spare, and need no division.
  uint64_t stripes = terms.stripes;
  if (chunks_in_slot * chunk * stripes > Layout::kSlotBytes) {
    const uint64_t least = chunks_in_slot * std::min(chunk, kLeastStripedChunk);
    stripes = std::clamp<uint64_t>(Layout::kSlotBytes / least, 1, stripes);
    chunk = std::min(chunk, Layout::kSlotBytes / stripes / chunks_in_slot);
  }
  call_.chunk_bytes = std::max<uint64_t>(64, chunk / 64 * 64);
  call_.slot_bytes = call_.chunk_bytes * chunks_in_slot;
  const uint64_t pieces = std::max<uint64_t>(1, CeilDivide(terms.longest_block, call_.chunk_bytes));
  used_ = std::min(stripes, pieces);
  if (used_ == 1) return stripes_[0].Assign(0, pieces);
  for (uint64_t index = 0; index < used_; ++index) {
    stripes_[index].Assign(index * pieces / used_, (index + 1) * pieces / used_);
  }
}

bool Large::FillEarly() {
  if (!fills_early_ || !stripes_[0].TryFill()) return false;
  stripes_[0].TryFill();
  segment_.MarkAllForWake();
  return true;
}

void Large::Begin(const Cell::Terms& terms) {
  Divide(terms);
  if (call_.mapped) MapBuffers();
}

void Large::MapBuffers() {
  const auto buffers = [&](int rank) -> auto& { return segment_.cell(rank, call_.number).buffers; };
  if (call_.route == Route::kTree) {
    for (const Tree::Step& step : call_.path) {
      for (const auto& [node, rank] : step.node->children) {
        if (node != nullptr || rank == segment_.rank()) continue;
        call_.mapped_inputs[rank] = peers_.Map(rank, buffers(rank).input);
      }
    }
    return;
  }
  const Plan& plan = call_.plan;
  for (int rank = 0; rank < segment_.size(); ++rank) {
    if (rank == segment_.rank()) continue;
    const Cell::Buffers& theirs = buffers(rank);
    if (plan.Receives(segment_.rank())) call_.mapped_inputs[rank] = peers_.Map(rank, theirs.input);
    const bool in_place = plan.shares_result() && theirs.output == theirs.input;
    call_.mapped_outputs[rank] =
        in_place ? call_.mapped_inputs[rank] : peers_.Map(rank, theirs.output);
  }
}

void Large::Unmap() {
  if (!call_.mapped) return;
  std::ranges::fill(call_.mapped_inputs, nullptr);
  std::ranges::fill(call_.mapped_outputs, nullptr);
}

bool Large::Advance() {
  if (used_ > 1) return AdvanceInParallel();
  int steps = 0;
  while (steps < kStepsPerCall && stripes_[0].Step()) ++steps;
  if (steps > 0) segment_.MarkAllForWake();
  return steps > 0;
}

// The other threads are called on only once there is work, so that they do not poll for a late
// rank. Any number of them can finish any number of stripes.
bool Large::AdvanceInParallel() {
  if (std::ranges::none_of(used(), &Stripe::Step)) return false;
  segment_.MarkAllForWake();
  segment_.WakeMarked();
  threads_ = std::min<size_t>(used_, shm_host->threads(settings_.threads));
  const auto work = [](void* argument, uint32_t thread) {
    Large& self = *static_cast<Large*>(argument);
    const bool has_one_stripe = self.threads_ == self.used_;
    for (size_t index = thread; index < self.used_; index += self.threads_) {
      Stripe& stripe = self.stripes_[index];
      int steps = has_one_stripe ? kStepsPerThread : kStepsPerCall;
      for (int polls = 0; steps > 0 && !stripe.finished();) {
        if (stripe.Step()) {
          --steps;
          polls = 0;
        } else if (!has_one_stripe || ++polls == kPollsPerThread) {
          break;
        }
      }
    }
  };
  threads_ > 1 ? shm_host->run(threads_, work, this) : work(this, 0);
  segment_.MarkAllForWake();
  return true;
}

bool Large::finished() const { return std::ranges::all_of(used(), &Stripe::finished); }

int Large::aborted_peer() const {
  return std::ranges::max_element(used(), {}, &Stripe::aborted_peer)->aborted_peer();
}

}  // namespace plait::shm
