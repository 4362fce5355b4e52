// Agreement over the tree. Each node below the root has a relay: a rank that waits for the cells of
// the node's children, and publishes one that stands for them all. That has their fingerprint, and
// a small reduction's partial result or a large call's terms. So whatever the number of ranks, each
// reads the children of two nodes at most, and a call takes a trip for each level.
#include "plugins/shm/collectives.h"
#include "plugins/shm/payload.h"

namespace plait::shm {
namespace {

// In a relay's sequence number: ranks under its node have made different calls.
constexpr uint64_t kDisagreed = uint64_t{1} << 63;

}  // namespace

// Nobody goes ahead, so all have finished the call before last, and two cells are enough.
Cell& Collectives::CellOf(const Tree::Child& child) const {
  return child.node == nullptr ? CellOf(child.rank)
                               : segment_.area(child.rank).relay_cells[calls_ % 2];
}

bool Collectives::AgreeOverTree() {
  if (relayed_node_ != nullptr && relayed_ < calls_) {
    const Children children = CompareChildren(*relayed_node_);
    if (children == Children::kAwaited) return false;
    Relay(children == Children::kAgree);
  }
  const Children children = CompareChildren(tree_.root());
  if (children == Children::kAwaited) return false;
  // All ranks have published their own cells by now, and those tell which one differs.
  if (children == Children::kDisagree) return CompareFingerprints(calls_);
  agreed_ = calls_;
  return true;
}

// It looks at every cell each time, so that they are all on their way at once.
Collectives::Children Collectives::CompareChildren(const Tree::Node& node) {
  bool arrived = true;
  bool agree = true;
  for (const Tree::Child& child : node.children) {
    const Cell& cell = CellOf(child);
    __builtin_prefetch(reinterpret_cast<const std::byte*>(&cell) + 64);
    const uint64_t sequence = cell.sequence.load(std::memory_order_acquire);
    arrived &= (sequence & ~kDisagreed) == calls_;
    agree &= sequence == calls_ && Same(cell.fingerprint, fingerprints_[calls_ % 2]);
  }
  return !arrived ? Children::kAwaited : agree ? Children::kAgree : Children::kDisagree;
}

void Collectives::Relay(bool agreed) {
  const Tree::Node& node = *relayed_node_;
  Cell& cell = CellOf({&node, rank_});
  const Plan plan(*task_, core::kKinds[task_->kind], size_);
  if (agreed && state_ == State::kLarge) {
    cell.buffers.terms = TermsOf(node);
  } else if (agreed && plan.reduces()) {
    const Payload partial(plan, size_, reduction_.widening());
    if (task_->input_counts == nullptr) {
      ReduceChildren(node, 0, {partial.In(cell, 0), Payload(plan, size_).bytes});
    }
    for (int receiver = 0; task_->input_counts != nullptr && receiver < size_; ++receiver) {
      ReduceChildren(node, receiver, {partial.In(cell, receiver), plan.BlockFor(receiver).size()});
    }
  }
  cell.fingerprint = fingerprints_[calls_ % 2];
  cell.sequence.store(agreed ? calls_ : calls_ | kDisagreed, std::memory_order_release);
  relayed_ = calls_;
  MarkReadersForWake(*node.parent);
}

void Collectives::MarkReadersForWake(const Tree::Node& parent) {
  parent.parent == nullptr ? segment_.MarkAllForWake() : segment_.MarkForWake(parent.relay);
}

Cell::Terms Collectives::TermsOf(const Tree::Node& node) const {
  Cell::Terms terms = CellOf(node.children.front()).buffers.terms;
  for (const Tree::Child& child : node.children) terms.Merge(CellOf(child).buffers.terms);
  return terms;
}

// From the start of the block for `receiver`. The size of `output` is before any widening.
void Collectives::ReduceChildren(const Tree::Node& node, int receiver, Bytes output) const {
  const Plan plan(*task_, core::kKinds[task_->kind], size_);
  const Payload own(plan, size_);
  const Payload partial(plan, size_, reduction_.widening());
  std::array<const void*, Tree::kMaxChildren> sources{};
  for (size_t i = 0; const Tree::Child& child : node.children) {
    sources[i++] = (child.node != nullptr ? partial : own).In(CellOf(child), receiver);
  }
  if (!output.empty()) reduction_.AtNode(node, sources.data(), output.data(), output.size());
}

}  // namespace plait::shm
