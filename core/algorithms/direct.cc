// Algorithms in which data goes straight to the rank that needs it. They move as few bytes as a
// ring does, in fewer rounds, but over more connections.
#include <algorithm>

#include "core/algorithms/algorithms.h"
#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/reducer.h"
#include "core/operation/blocks.h"
#include "core/operation/traits.h"

namespace plait::core {
namespace {

// Scratch holds one piece from each rank.
uint64_t DirectPieceBytes(const Team& team, uint64_t longest_block) {
  const Tuning& tuning = team.tuning();
  if (tuning.fewest_rounds) {
    const auto bytes = std::clamp<uint64_t>(tuning.stage_bytes / team.size(), 1, longest_block);
    return PieceCount(bytes, kDeviceAlignment) * kDeviceAlignment;
  }
  const uint64_t bytes = kDirectScratchPieces * tuning.piece_bytes / team.size() / 8 * 8;
  return std::max<uint64_t>(8, std::min(bytes, longest_block));
}

}  // namespace

// Any collective that only moves blocks: the gathers, scatters and all-to-alls.
Routine DirectExchange(Team& team, const plait_task& task) {
  co_await FinishCheck(team);
  const KindTraits& kind = kKinds[task.kind];
  if (kind.rooted() && team.rank() != task.peer) {
    team.Send(task.peer, Input(task));
    team.Recv(task.peer, Output(task));
    co_return co_await team.Post();
  }
  const int self = team.rank();
  const auto block_for = [&](int rank) -> ConstBytes {
    if (task.input == nullptr || (kind.root == Root::kReceives && rank != self)) return {};
    return kind.input == Shape::kOne ? Input(task) : InputBlocks(task)[rank];
  };
  const auto block_from = [&](int rank) -> Bytes {
    if (task.output == nullptr || (kind.root == Root::kSends && rank != self)) return {};
    return kind.output == Shape::kOne ? Output(task) : OutputBlocks(task)[rank];
  };
  // The two lengths differ only if the counts are wrong, and not yet checked.
  const ConstBytes own = block_for(self);
  team.Copy(own.first(std::min(own.size(), block_from(self).size())), block_from(self));
  const int peers_per_round = team.tuning().fewest_rounds ? team.size()
                              : kind.rooted()             ? kRootPeersPerRound
                                                          : kAlltoallPeersPerRound;
  for (int distance = 1; distance < team.size(); ++distance) {
    team.Recv(team.RankAt(-distance), block_from(team.RankAt(-distance)));
    team.Send(team.RankAt(distance), block_for(team.RankAt(distance)));
    if (distance % peers_per_round == 0) co_await team.Post();
  }
  co_await team.Post();
}

// A block's owner combines all its parts at once, in rank order, so there are no partial results.
Routine DirectReduceScatter(Team& team, const plait_task& task) {
  co_await FinishCheck(team);
  Reducer reducer(team, task);
  const auto input = InputBlocks(task);
  const int size = team.size();
  const uint64_t longest = input.Longest(size);
  const uint64_t piece = DirectPieceBytes(team, longest);
  const Bytes scratch = team.Scratch(piece * size);
  const std::span<const void*> parts = team.HostArray<const void*>(size);
  for (uint64_t index = 0; index < PieceCount(longest, piece); ++index) {
    const ConstBytes own = Piece(input[team.rank()], index, piece);
    parts[team.rank()] = own.data();
    for (int distance = 1; distance < size; ++distance) {
      const Bytes part = scratch.subspan(distance * piece, own.size());
      parts[team.RankAt(-distance)] = part.data();
      team.Recv(team.RankAt(-distance), part);
      team.Send(team.RankAt(distance), Piece(input[team.RankAt(distance)], index, piece));
    }
    co_await team.Post();
    co_await reducer.Combine(parts, Piece(Output(task), index, piece), true);
  }
}

}  // namespace plait::core
