// Pieces flow up a tree: a rank sends one partial result while it receives the parts of the next.
// A small buffer is allreduced instead, which adds no message to those of the mismatch check.
#include <algorithm>
#include <array>

#include "core/algorithms/algorithms.h"
#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/reducer.h"
#include "core/algorithms/tree.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// As a reduce-scatter in which the root's block is the only one.
Routine ReduceAtRoot(Team& team, const plait_task& task) {
  const std::span<uint64_t> layout = team.HostArray<uint64_t>(uint64_t{2} * team.size());
  std::ranges::fill(layout, 0);
  layout[task.peer] = task.count;
  plait_task scatter = task;
  scatter.input_counts = layout.data();
  scatter.input_offsets = &layout[team.size()];
  co_await DirectReduceScatter(team, scatter);
}

}  // namespace

Routine Reduce(Team& team, const plait_task& task) {
  if (ReducesDirectly(team, task)) co_return co_await ReduceAtRoot(team, task);
  const ConstBytes input = Input(task);
  if (input.size() <= team.tuning().small_bytes) {
    const Bytes result = team.rank() == task.peer ? Output(task) : team.Scratch(input.size());
    co_return co_await DoublingAllreduce(team, task, input, result);
  }
  co_await FinishCheck(team);
  const Tree tree = Tree::ForPipeline(team, task.peer, input.size());
  Reducer reducer(team, task);
  const uint64_t piece = std::min<uint64_t>(team.tuning().piece_bytes, input.size());
  const size_t children = tree.children().size();
  const Bytes scratch = team.Scratch(piece * (children + 1));

  std::array<const void*, Tree::kMaxChildren + 1> parts{};
  ConstBytes partial;
  for (uint64_t step = 0; step <= PieceCount(input.size(), piece); ++step) {
    const ConstBytes own = Piece(input, step, piece);
    parts[0] = own.data();
    for (size_t child = 0; child < children; ++child) {
      const Bytes part = scratch.subspan(piece * (child + 1), own.size());
      parts[child + 1] = part.data();
      team.Recv(tree.children()[child].rank, part);
    }
    if (!tree.is_root()) team.Send(tree.parent(), partial);
    co_await team.Post();

    partial = own;
    if (tree.is_root() || children > 0) {
      const Bytes result =
          tree.is_root() ? Piece(Output(task), step, piece) : scratch.first(own.size());
      co_await reducer.Combine(std::span(parts).first(children + 1), result, tree.is_root());
      partial = result;
    }
  }
}

}  // namespace plait::core
