// Gather and its mirror image, scatter. Small blocks are packed along a binomial tree, in
// ceil(log2 N) rounds. Large ones go straight between the root and their rank.
#include "core/algorithms/algorithms.h"
#include "core/algorithms/tree.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// A child's share of the packed blocks of this rank's subtree.
Bytes Share(Bytes packed, const Tree& tree, const Tree::Branch& child, uint64_t block) {
  return packed.subspan(block * (child.distance - tree.self().distance), block * child.size);
}

Routine TreeGather(Team& team, const plait_task& task) {
  const Tree tree = Tree::Binomial(team, task.peer);
  const uint64_t block = Input(task).size();
  const Bytes packed = team.Scratch(block * tree.self().size);
  team.Copy(Input(task), packed);
  for (const Tree::Branch& child : tree.children()) {
    team.Recv(child.rank, Share(packed, tree, child, block));
  }
  co_await team.Post();
  if (!tree.is_root()) team.Send(tree.parent(), packed);
  for (int i = 0; tree.is_root() && i < team.size(); ++i) {
    team.Copy(Piece(packed, i, block), OutputBlocks(task)[team.RankAt(i)]);
  }
  co_await team.Post();
}

Routine TreeScatter(Team& team, const plait_task& task) {
  const Tree tree = Tree::Binomial(team, task.peer);
  const uint64_t block = Output(task).size();
  const Bytes packed = team.Scratch(block * tree.self().size);
  for (int i = 0; tree.is_root() && i < team.size(); ++i) {
    team.Copy(InputBlocks(task)[team.RankAt(i)], Piece(packed, i, block));
  }
  if (!tree.is_root()) team.Recv(tree.parent(), packed);
  co_await team.Post();
  team.Copy(packed.first(block), Output(task));
  for (const Tree::Branch& child : tree.children()) {
    team.Send(child.rank, Share(packed, tree, child, block));
  }
  co_await team.Post();
}

}  // namespace

Routine Gather(Team& team, const plait_task& task) {
  return SmallBlocks(team, task) ? TreeGather(team, task) : DirectExchange(team, task);
}

Routine Scatter(Team& team, const plait_task& task) {
  return SmallBlocks(team, task) ? TreeScatter(team, task) : DirectExchange(team, task);
}

}  // namespace plait::core
