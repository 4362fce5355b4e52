// Small buffers are reduced whole. In larger ones a rank sends (N - 1) / N of the buffer: by
// recursive halving, or for the largest and for very uneven ones, around the ring.
#include <algorithm>
#include <array>

#include "core/algorithms/algorithms.h"
#include "core/algorithms/halving.h"
#include "core/algorithms/mismatch_check.h"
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
  co_await FinishCheck(team);

  const uint64_t longest = input.Longest(team.size());
  const uint64_t piece = std::min(StepBytes(team), longest);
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

// Halving needs equal blocks in a row. Unless the input is that, and fits in a chunk, a slice of
// each block is copied to scratch at a time, and padded.
Routine SlicedReduceScatter(Team& team, const plait_task& task) {
  const auto input = InputBlocks(task);
  const uint64_t longest = input.Longest(team.size());
  const uint64_t most = std::max<uint64_t>(ChunkBytes(team, team.size()) / team.size() / 8 * 8, 8);
  if (input.counts == nullptr && longest <= most) {
    co_return co_await HalvingReduceScatter(team, task, {input.base, longest * team.size()},
                                            Output(task));
  }
  const Bytes scratch = team.Scratch(std::min(longest, most) * team.size());
  for (uint64_t index = 0; index < PieceCount(longest, most); ++index) {
    const uint64_t slice = PieceBytes(longest, index, most);
    for (int rank = 0; rank < team.size(); ++rank) {
      const ConstBytes part = Piece(input[rank], index, most);
      const Bytes place = Piece(scratch, rank, slice);
      team.Copy(part, place);
      // Stale bytes could raise a floating-point exception.
      if (team.stream() == nullptr) std::ranges::fill(place.subspan(part.size()), std::byte{});
    }
    const Bytes output = Piece(Output(task), index, most);
    const Bytes padded = output.size() == slice ? output : Piece(scratch, team.rank(), slice);
    co_await HalvingReduceScatter(team, task, scratch.first(slice * team.size()), padded);
    team.Copy(padded.first(output.size()), output);
  }
}

// Whether padding would more than double the blocks.
bool IsUneven(const Team& team, const plait_task& task) {
  const auto input = InputBlocks(task);
  return input.Longest(team.size()) * team.size() > 2 * input.Total(team.size());
}

Routine DoublingReduceScatter(Team& team, const plait_task& task) {
  const uint64_t block = Output(task).size();
  const Bytes whole = team.Scratch(block * team.size());
  const ConstBytes input(static_cast<const std::byte*>(task.input), whole.size());
  co_await DoublingAllreduce(team, task, input, whole);
  team.Copy(Piece(whole, team.rank(), block), Output(task));
}

}  // namespace

Routine ReduceScatter(Team& team, const plait_task& task) {
  if (ReducesDirectly(team, task)) return DirectReduceScatter(team, task);
  if (SmallBlocks(team, task)) return DoublingReduceScatter(team, task);
  if (ReducesOnRing(team, InputBlocks(task).Longest(team.size())) || IsUneven(team, task)) {
    return RingReduceScatter(team, task);
  }
  return SlicedReduceScatter(team, task);
}

}  // namespace plait::core
