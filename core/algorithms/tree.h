// This rank's place in a tree over the group.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "core/executor/team.h"

namespace plait::core {

class Tree {
 public:
  // A rank and its subtree, whose `size` ranks are consecutive around the ring. `distance` is the
  // rank's from the root.
  struct Branch {
    int rank;
    int distance;
    int size;
  };

  // log2 N deep.
  static Tree Binomial(const Team& team, int root) {
    Tree tree(team, root);
    const int own = tree.self_.distance;
    const int reach =
        own == 0 ? static_cast<int>(std::bit_ceil<unsigned>(team.size())) : own & -own;
    tree.self_.size = std::min(reach, team.size() - own);
    if (own != 0) tree.parent_ = team.RankAt(-reach);
    for (int step = reach / 2; step > 0; step /= 2) {
      if (step >= tree.self_.size) continue;
      tree.children_[tree.child_count_++] = {team.RankAt(step), own + step,
                                             std::min(step, tree.self_.size - step)};
    }
    return tree;
  }

  // N deep, but no rank sends anything twice.
  static Tree Chain(const Team& team, int root) {
    Tree tree(team, root);
    const int own = tree.self_.distance;
    tree.self_.size = team.size() - own;
    if (own != 0) tree.parent_ = team.RankAt(-1);
    if (tree.self_.size > 1) {
      tree.children_[tree.child_count_++] = {team.RankAt(1), own + 1, tree.self_.size - 1};
    }
    return tree;
  }

  // Whichever pipelines `bytes` in fewer steps of one piece.
  static Tree ForPipeline(const Team& team, int root, uint64_t bytes) {
    const uint64_t pieces = PieceCount(bytes, team.tuning().piece_bytes);
    const uint64_t depth = std::bit_width<unsigned>(team.size() - 1);
    return pieces + team.size() - 2 < pieces * depth ? Chain(team, root) : Binomial(team, root);
  }

  bool is_root() const { return parent_ < 0; }
  int parent() const { return parent_; }
  const Branch& self() const { return self_; }
  std::span<const Branch> children() const { return {children_.data(), child_count_}; }

  static constexpr size_t kMaxChildren = 31;

 private:
  Tree(const Team& team, int root)
      : self_{team.rank(), (team.rank() - root + team.size()) % team.size(), 1} {}

  Branch self_;
  int parent_ = -1;
  std::array<Branch, kMaxChildren> children_{};
  size_t child_count_ = 0;
};

}  // namespace plait::core
