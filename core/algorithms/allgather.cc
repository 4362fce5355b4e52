// Small blocks use Bruck's algorithm, in ceil(log2 N) rounds. Large ones go around the ring.
#include "core/algorithms/algorithms.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// In each of N - 1 hops a rank passes on the block that it got in the last. All of its links are
// busy throughout, so pieces would add nothing.
Routine RingAllgather(Team& team, const plait_task& task) {
  const auto output = OutputBlocks(task);
  team.Copy(Input(task), output[team.rank()]);
  for (int hop = 0; hop < team.size() - 1; ++hop) {
    team.Recv(team.RankAt(-1), output[team.RankAt(-1 - hop)]);
    team.Send(team.RankAt(1), output[team.RankAt(-hop)]);
    co_await team.Post();
  }
}

Routine BruckAllgather(Team& team, const plait_task& task) {
  // Block i here is that of the rank i ahead. Each round doubles how many are known.
  const uint64_t block = Input(task).size();
  const Bytes known = team.Scratch(block * team.size());
  team.Copy(Input(task), known);
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const uint64_t bytes = block * std::min(distance, team.size() - distance);
    team.Recv(team.RankAt(distance), known.subspan(block * distance, bytes));
    team.Send(team.RankAt(-distance), known.first(bytes));
    co_await team.Post();
  }
  for (int i = 0; i < team.size(); ++i) {
    team.Copy(Piece(known, i, block), OutputBlocks(task)[team.RankAt(i)]);
  }
}

}  // namespace

Routine Allgather(Team& team, const plait_task& task) {
  if (SmallBlocks(team, task)) return BruckAllgather(team, task);
  return team.tuning().fewest_rounds ? DirectExchange(team, task) : RingAllgather(team, task);
}

}  // namespace plait::core
