// Small buffers are reduced whole, in about log2 N rounds. Large ones go around the ring, in which
// a rank sends (N - 1) / N of the buffer.
#include <algorithm>
#include <array>

#include "core/algorithms/algorithms.h"
#include "core/algorithms/reducer.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// A piece of a block starts at the rank after its owner, and each rank on its way adds its own
// part. Two pieces take turns, so that one is combined while the other travels.
Routine RingReduceScatter(Team& team, const plait_task& task) {
  Reducer reducer(team, task);
  const auto input = InputBlocks(task);
  const int hops = team.size() - 1;
  if (hops == 0) co_return co_await reducer.Finish(input[0].data(), Output(task));

  const uint64_t longest = input.Longest(team.size());
  const uint64_t piece = std::min(team.tuning().piece_bytes, longest);
  const Bytes scratch = team.Scratch(4 * piece);

  struct Chunk {
    Executor::Round round;
    ConstBytes own;  // This rank's part of what is arriving.
    Bytes arriving;
    Bytes result;
    bool last = false;
  };
  std::array<Chunk, 2> chunks{};
  const uint64_t steps = 2 * PieceCount(PieceCount(longest, piece), 2) * hops;
  for (uint64_t step = 0; step < steps + 2; ++step) {
    Chunk& chunk = chunks[step % 2];
    co_await chunk.round;
    co_await reducer.Combine(chunk.arriving.data(), chunk.own.data(), chunk.result, chunk.last);
    if (step >= steps) continue;

    const int hop = static_cast<int>(step / 2 % hops);
    const uint64_t index = step / 2 / hops * 2 + step % 2;
    team.Send(team.RankAt(1),
              hop == 0 ? Piece(input[team.RankAt(-1)], index, piece) : chunk.result);
    chunk.own = Piece(input[team.RankAt(-2 - hop)], index, piece);
    chunk.arriving = scratch.subspan((step % 2 * 2 + hop % 2) * piece, chunk.own.size());
    chunk.last = hop == hops - 1;
    chunk.result = chunk.last ? Piece(Output(task), index, piece) : chunk.arriving;
    team.Recv(team.RankAt(-1), chunk.arriving);
    chunk.round = team.Post();
  }
}

}  // namespace

Routine ReduceScatter(Team& team, const plait_task& task) {
  if (ReducesDirectly(team, task)) co_return co_await DirectReduceScatter(team, task);
  if (!SmallBlocks(team, task)) co_return co_await RingReduceScatter(team, task);
  const uint64_t block = Output(task).size();
  const Bytes whole = team.Scratch(block * team.size());
  const ConstBytes input(static_cast<const std::byte*>(task.input), whole.size());
  co_await DoublingAllreduce(team, task, input, whole);
  team.Copy(Piece(whole, team.rank(), block), Output(task));
}

}  // namespace plait::core
