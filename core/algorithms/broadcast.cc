// Pieces flow down a tree: a rank passes one on while it receives the next.
#include "core/algorithms/algorithms.h"
#include "core/algorithms/tree.h"
#include "core/operation/blocks.h"

namespace plait::core {

Routine Broadcast(Team& team, const plait_task& task) {
  const Bytes output = Output(task);
  const Tree tree = Tree::ForPipeline(team, task.peer, output.size());
  const ConstBytes source = tree.is_root() ? Input(task) : output;
  const uint64_t piece = team.tuning().piece_bytes;
  for (uint64_t step = 0; step <= PieceCount(output.size(), piece); ++step) {
    if (!tree.is_root()) team.Recv(tree.parent(), Piece(output, step, piece));
    if (step > 0) {
      for (const Tree::Branch& child : tree.children()) {
        team.Send(child.rank, Piece(source, step - 1, piece));
      }
    }
    const Executor::Round round = team.Post();
    if (tree.is_root() && step > 0) {
      team.Copy(Piece(source, step - 1, piece), Piece(output, step - 1, piece));
    }
    co_await round;
  }
}

}  // namespace plait::core
