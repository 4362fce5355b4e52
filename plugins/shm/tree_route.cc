// The tree route, for reductions. A piece has a chunk for each place in the tree's order. At each
// node above it, a rank works on its share of those places:
//
// 1. Fill: it copies its input into its slot, unless the others can map that.
// 2. Reduce, from its parent up to the root: it combines the node's children into its slot.
// 3. Copy, in an allreduce, back down: it fetches the result from the node above.
// 4. Drain: it copies the whole result from the ranks under its parent.
//
// So a subtree takes in and gives out each element once, however many ranks it has, and a rank
// waits for only a few others at each node.
//
//   slot: the input's chunks | partial results, node by node | results, likewise
#include <ranges>

#include "plugins/shm/stripe.h"

namespace plait::shm {

class Stripe::TreeRoute {
 public:
  explicit TreeRoute(Stripe& stripe)
      : stripe_(stripe), call_(stripe.call_), plan_(call_.plan), own_(stripe.CountersOf(rank_)) {}

  // Later stages come first, since they free the slots.
  bool Step() {
    if (stripe_.done_ == stripe_.pieces_) return stripe_.finished_ = InputIsRead();
    if (TryDrain()) return true;
    for (size_t step = 0; copies_down() && step + 1 < call_.path.size(); ++step) {
      if (TryCopy(step)) return true;
    }
    if (TryFill()) return true;
    for (size_t step = call_.path.size(); step-- > 0;) {
      if (TryReduce(step)) return true;
    }
    return false;
  }

 private:
  using Node = Tree::Node;
  using Share = Tree::Share;
  using Stage = std::array<Counter, Tree::kMaxDepth> Counters::*;

  bool copies_down() const { return plan_.shares_result() && !plan_.rooted(); }

  // The chunks of some places within this rank's buffer. Those of a shared result lie side by side.
  // Otherwise there is just one, of the block for that place's rank.
  template <typename Byte>
  std::span<Byte> Chunks(std::span<Byte> whole, int begin, int end, uint64_t piece) const {
    const uint64_t first = (stripe_.first_ + piece) * stripe_.size_ + begin;
    return Part(whole, first * call_.chunk_bytes, (end - begin) * call_.chunk_bytes);
  }
  ConstBytes Input(int begin, int end, uint64_t piece) const {
    if (plan_.shares_result()) return Chunks(plan_.input(), begin, end, piece);
    return stripe_.ChunkOf(plan_.BlockFor(call_.tree.order()[begin]), piece);
  }
  int RunEnd(int begin, int end) const { return plan_.shares_result() ? end : begin + 1; }
  // What `own` is in this rank's input, in a peer's.
  const std::byte* MappedInput(int rank, int place, ConstBytes own) const {
    const int owner = plan_.shares_result() ? 0 : call_.tree.order()[place];
    return call_.MappedBlock(rank, owner) + (own.data() - plan_.BlockFor(owner).data());
  }

  std::byte* InSlot(int rank, uint64_t chunks, uint64_t piece) const {
    return stripe_.SlotOf(rank, piece) + chunks * call_.chunk_bytes;
  }
  std::byte* Partial(const Share& share, int place, uint64_t piece) const {
    const uint64_t held = share.held_below + place - share.begin;
    return InSlot(share.rank, stripe_.size_ + held * widening_, piece);
  }
  std::byte* Result(const Share& share, int place, uint64_t piece) const {
    const uint64_t held = share.held_below + place - share.begin;
    return InSlot(share.rank, stripe_.size_ + call_.tree.most_held() * widening_ + held, piece);
  }

  // Whether the ranks that have those places at a node have taken the piece through a stage.
  bool HavePassed(const Node& node, int begin, int end, Stage stage, uint64_t piece) const {
    for (int place = begin; place < end; place = node.ShareWith(place).end) {
      const Counters& counters = stripe_.CountersOf(node.ShareWith(place).rank);
      if (!stripe_.Passed((counters.*stage)[node.depth], piece)) return false;
    }
    return true;
  }
  static Stage ReducingAt(const Node& node) {
    return node.parent != nullptr ? &Counters::partials : &Counters::results;
  }

  // No counter guards the slot. This rank is done with piece P - 2, so all have filled that one,
  // and so all are done with P - 4.
  bool TryFill() {
    static_assert(Layout::kSlots >= 4);
    const uint64_t piece = stripe_.filled_;
    if (piece == stripe_.pieces_ || piece >= stripe_.done_ + 2) return false;
    const Share& own = call_.path.front().share;
    for (const auto& [begin, end] : {std::pair(0, own.begin), {own.end, stripe_.size_}}) {
      for (int place = begin; !call_.mapped && place < end; place = RunEnd(place, end)) {
        const ConstBytes input = Input(place, RunEnd(place, end), piece);
        call_.copy.Write({InSlot(rank_, place, piece), input.size()}, input.data());
      }
    }
    stripe_.Publish(own_.filled, ++stripe_.filled_);
    return true;
  }

  bool TryReduce(size_t step) {
    const auto& [node, own] = call_.path[step];
    const uint64_t piece = stripe_.reduced_[step];
    if (piece == (step == 0 ? stripe_.filled_ : stripe_.reduced_[step - 1])) return false;
    for (const Tree::Child& child : node->children) {
      const bool ready =
          child.node == nullptr
              ? stripe_.Passed(stripe_.CountersOf(child.rank).filled, piece)
              : HavePassed(*child.node, own.begin, own.end, &Counters::partials, piece);
      if (!ready) return false;
    }
    for (int place = own.begin; place < own.end;) place = ReduceRun(*node, own, place, piece);
    const auto is_leaf = [](const Tree::Child& child) { return child.node == nullptr; };
    if (call_.mapped && stripe_.FindAborted(node->children | std::views::filter(is_leaf) |
                                            std::views::transform(&Tree::Child::rank))) {
      return true;
    }
    stripe_.Publish((own_.*ReducingAt(*node))[node->depth], ++stripe_.reduced_[step]);
    return true;
  }

  // Reduces from `place` for as long as every input is contiguous, and returns the next place.
  int ReduceRun(const Node& node, const Share& own, int place, uint64_t piece) const {
    int end = RunEnd(place, own.end);
    for (const Tree::Child& child : node.children) {
      if (child.node != nullptr) end = std::min(end, child.node->ShareWith(place).end);
    }
    const ConstBytes input = Input(place, end, piece);
    if (input.empty()) return end;

    std::array<const void*, Tree::kMaxChildren> sources{};
    std::array<Bytes, Tree::kMaxChildren> in_peers_slots{};
    for (size_t i = 0; i < node.children.size(); ++i) {
      const auto& [below, rank] = node.children[i];
      if (below != nullptr) {
        const Share& share = below->ShareWith(place);
        const Bytes partial(Partial(share, place, piece), input.size() * widening_);
        sources[i] = partial.data();
        if (share.rank != rank_) in_peers_slots[i] = partial;
      } else if (rank == rank_) {
        sources[i] = input.data();
      } else if (call_.mapped) {
        sources[i] = MappedInput(rank, place, input);
      } else {
        in_peers_slots[i] = {InSlot(rank, place, piece), input.size()};
        sources[i] = in_peers_slots[i].data();
      }
    }
    std::byte* const target = node.parent != nullptr ? Partial(own, place, piece)
                              : plan_.shares_result()
                                  ? Result(own, place, piece)
                                  : stripe_.ChunkOf(plan_.output(), piece).data();
    call_.reduction.AtNode(node, sources.data(), target, input.size());
    for (const Bytes read : in_peers_slots) call_.copy.DirtyLines(read);
    return end;
  }

  // Calls `take` with each run of those places' results at a node, once they are all there.
  template <typename Take>
  bool TryTake(const Node& node, int begin, int end, uint64_t piece, Take take) const {
    if (!HavePassed(node, begin, end, &Counters::results, piece)) return false;
    for (int place = begin; place < end; place = node.ShareWith(place).end) {
      const Share& share = node.ShareWith(place);
      take(place, Chunks(plan_.output(), place, std::min(end, share.end), piece),
           Result(share, place, piece));
    }
    return true;
  }

  bool TryCopy(size_t step) {
    const Tree::Step& at = call_.path[step];
    const uint64_t piece = stripe_.copied_[step];
    const bool is_under_root = step + 2 == call_.path.size();
    if (piece == (is_under_root ? stripe_.reduced_ : stripe_.copied_)[step + 1]) return false;
    const auto copy = [&](int place, Bytes output, std::byte* result) {
      call_.copy.Read({Result(at.share, place, piece), output.size()}, result, Readers::kSeveral);
    };
    if (!TryTake(*at.node->parent, at.share.begin, at.share.end, piece, copy)) return false;
    stripe_.Publish(own_.results[at.node->depth], ++stripe_.copied_[step]);
    return true;
  }

  // The root of a reduce is the result's only reader, and takes it straight from the top.
  bool TryDrain() {
    const uint64_t piece = stripe_.done_;
    const size_t top = call_.path.size() - 1;
    const bool copied_down = copies_down() && top > 0;
    if (piece == (copied_down ? stripe_.copied_[0] : stripe_.reduced_[top])) return false;
    const auto drain = [&](int /*place*/, Bytes output, std::byte* result) {
      call_.copy.Read(output, result, plan_.readers());
    };
    if (plan_.shares_result() && plan_.HasOutput(rank_) &&
        !TryTake(*call_.path[copied_down ? 0 : top].node, 0, stripe_.size_, piece, drain)) {
      return false;
    }
    stripe_.Publish(own_.done, ++stripe_.done_);
    return true;
  }

  bool InputIsRead() const {
    const Node& parent = *call_.path.front().node;
    return !call_.mapped ||
           HavePassed(parent, 0, stripe_.size_, ReducingAt(parent), stripe_.pieces_ - 1);
  }

  Stripe& stripe_;
  const LargeCall& call_;
  const Plan& plan_;
  const int rank_ = stripe_.rank_;
  const uint64_t widening_ = call_.reduction.widening();
  Counters& own_;
};

bool Stripe::StepTree() { return TreeRoute(*this).Step(); }

}  // namespace plait::shm
