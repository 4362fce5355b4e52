// A short buffer spreads with the mismatch check. A longer one flows down a tree in pieces, or is
// scattered and then gathered by all, whichever the link model says is faster.
#include "core/algorithms/algorithms.h"
#include "core/algorithms/halving.h"
#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/tree.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// In each round, the root's half of its row gives the buffer to the other half.
Routine DoublingBroadcast(Team& team, const plait_task& task) {
  const int root = task.peer;
  const Bytes received = team.Scratch(team.rank() == root ? 0 : Output(task).size());
  const ConstBytes data = team.rank() == root ? Input(task) : received;
  for (Butterfly round = Butterfly::BeforeFirst(team); round.Next();) {
    const bool sends = round.InOwnHalf(root);
    const bool receives = !sends && round.InRow(root);
    const Butterfly::Messages messages =
        round.Swap(sends ? data : ConstBytes(), receives ? received : Bytes());
    co_await Exchange(team, round, messages);
  }
  team.Copy(data, Output(task));
}

// A rank passes one piece on while it receives the next.
Routine PipelinedBroadcast(Team& team, const plait_task& task, Tree tree) {
  const Bytes output = Output(task);
  const ConstBytes source = tree.is_root() ? Input(task) : output;
  const uint64_t piece = StepBytes(team);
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

Routine LongBroadcast(Team& team, const plait_task& task) {
  const uint64_t bytes = Output(task).size();
  const uint64_t ranks = team.size();
  const uint64_t depth = Butterfly::Rounds(team);
  const LinkModel& link = team.link();
  const uint64_t binomial = link.Nanoseconds(depth, depth * bytes);
  const uint64_t chain =
      link.Nanoseconds(ranks - 1, bytes + (ranks - 2) * std::min(StepBytes(team), bytes));
  const uint64_t scattered = link.Nanoseconds(2 * depth, 2 * (bytes - bytes / ranks));
  if (team.tuning().fewest_rounds || bytes <= team.tuning().small_bytes ||
      binomial <= std::min(chain, scattered)) {
    return PipelinedBroadcast(team, task, Tree::Binomial(team, task.peer));
  }
  if (scattered < chain) return ScatterAndAllgather(team, task);
  return PipelinedBroadcast(team, task, Tree::Chain(team, task.peer));
}

}  // namespace

Routine Broadcast(Team& team, const plait_task& task) {
  if (CheckIsPending(team) && IsLatencyBound(team, Output(task).size())) {
    co_return co_await DoublingBroadcast(team, task);
  }
  co_await FinishCheck(team);
  co_await LongBroadcast(team, task);
}

}  // namespace plait::core
