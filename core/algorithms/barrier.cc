// A barrier on a device stream. On the host, the mismatch check is the barrier.
#include "core/algorithms/algorithms.h"
#include "core/algorithms/dissemination.h"

namespace plait::core {

Routine StreamBarrier(Team& team, const plait_task& task) {
  const Bytes scratch = team.Scratch(2);
  plait_task allreduce = task;
  allreduce.kind = PLAIT_ALLREDUCE;
  allreduce.input = allreduce.output = scratch.data();
  allreduce.count = 1;
  allreduce.type = PLAIT_UINT8;
  if (team.Supports(allreduce)) co_return co_await team.PostNative(allreduce);
  co_await Disseminate(team, scratch.last(1), scratch.first(1), [] {});
}

}  // namespace plait::core
