// Small blocks use Bruck's algorithm, in ceil(log2 N) rounds. Large ones go straight to their rank.
#include "core/algorithms/algorithms.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// Block i has i ranks to travel, and takes a step of 2^k in round k if that bit of i is set.
Routine BruckAlltoall(Team& team, const plait_task& task) {
  const int size = team.size();
  const uint64_t block = task.count * task.element_bytes;
  const Bytes blocks = team.Scratch(block * size);
  const Bytes leaving = team.Scratch(block * size);
  const Bytes arriving = team.Scratch(block * size);
  for (int i = 0; i < size; ++i) {
    team.Copy(InputBlocks(task)[team.RankAt(i)], Piece(blocks, i, block));
  }
  for (int step = 1; step < size; step *= 2) {
    uint64_t moved = 0;
    for (int i = step; i < size; i = (i + 1) | step) {
      team.Copy(Piece(blocks, i, block), Piece(leaving, moved++, block));
    }
    team.Recv(team.RankAt(-step), arriving.first(moved * block));
    team.Send(team.RankAt(step), leaving.first(moved * block));
    co_await team.Post();
    moved = 0;
    for (int i = step; i < size; i = (i + 1) | step) {
      team.Copy(Piece(arriving, moved++, block), Piece(blocks, i, block));
    }
  }
  for (int i = 0; i < size; ++i) {
    team.Copy(Piece(blocks, i, block), OutputBlocks(task)[team.RankAt(-i)]);
  }
}

}  // namespace

Routine Alltoall(Team& team, const plait_task& task) {
  return SmallBlocks(team, task) ? BruckAlltoall(team, task) : DirectExchange(team, task);
}

}  // namespace plait::core
