// On the host, the mismatch check is the barrier. On a device stream, any exchange among all is.
#include "core/algorithms/algorithms.h"

namespace plait::core {

Routine Barrier(Team& team, const plait_task& task) {
  if (team.stream() == nullptr) co_return co_await CompareFingerprints(team, *task.fingerprint);
  const Bytes scratch = team.Scratch(2);
  plait_task allreduce = task;
  allreduce.kind = PLAIT_ALLREDUCE;
  allreduce.input = allreduce.output = scratch.data();
  allreduce.count = 1;
  allreduce.type = PLAIT_UINT8;
  if (team.Supports(allreduce)) co_return co_await team.PostNative(allreduce);
  for (int distance = 1; distance < team.size(); distance *= 2) {
    team.Recv(team.RankAt(-distance), scratch.first(1));
    team.Send(team.RankAt(distance), scratch.last(1));
    co_await team.Post();
  }
}

}  // namespace plait::core
