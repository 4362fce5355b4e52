// Decides who checks a collective and who runs it.
#include <algorithm>

#include "core/algorithms/two_level.h"
#include "core/operation/traits.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

Routine RunOnOneHost(Team& team, const plait_task& task) { co_await team.PostLocal(task); }

Routine RunInTwoLevels(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  if (hosts.count() == 1) return RunOnOneHost(team, task);
  if (hosts.largest() == 1 || PartialsMayOverflow(task)) return RunFlat(team, task);
  switch (task.kind) {
    case PLAIT_BROADCAST:
      return TwoLevelBroadcast(team, task);
    case PLAIT_ALLREDUCE:
      return TwoLevelAllreduce(team, task);
    case PLAIT_REDUCE:
      return TwoLevelReduce(team, task);
    case PLAIT_ALLGATHER:
    case PLAIT_ALLGATHERV:
      return TwoLevelAllgather(team, task);
    case PLAIT_REDUCE_SCATTER:
    case PLAIT_REDUCE_SCATTERV:
      return TwoLevelReduceScatter(team, task);
    case PLAIT_GATHER:
    case PLAIT_GATHERV:
    case PLAIT_SCATTER:
    case PLAIT_SCATTERV:
    case PLAIT_ALLTOALL:
    case PLAIT_ALLTOALLV:
      return TwoLevelExchange(team, task);
    default:
      return RunFlat(team, task);
  }
}

}  // namespace

Routine RunFlat(Team& team, const plait_task& task) {
  switch (task.kind) {
    case PLAIT_BROADCAST:
      return Broadcast(team, task);
    case PLAIT_ALLREDUCE:
      return Allreduce(team, task);
    case PLAIT_REDUCE:
      return Reduce(team, task);
    case PLAIT_ALLGATHER:
    case PLAIT_ALLGATHERV:
      return Allgather(team, task);
    case PLAIT_GATHER:
    case PLAIT_GATHERV:
      return Gather(team, task);
    case PLAIT_SCATTER:
    case PLAIT_SCATTERV:
      return Scatter(team, task);
    case PLAIT_REDUCE_SCATTER:
    case PLAIT_REDUCE_SCATTERV:
      return ReduceScatter(team, task);
    case PLAIT_ALLTOALL:
    case PLAIT_ALLTOALLV:
      return Alltoall(team, task);
    case PLAIT_BARRIER:
      return team.stream() != nullptr ? StreamBarrier(team, task)
                                      : CompareFingerprints(team, *task.fingerprint);
    default:
      Fail(PLAIT_ERROR_UNSUPPORTED, "the core has no algorithm for ", kKinds[task.kind].name);
  }
}

bool IsEmpty(const plait_task& task, int ranks) {
  if (task.kind == PLAIT_ALLTOALLV) return false;  // No rank knows all of its counts.
  const uint64_t* counts = task.input_counts != nullptr ? task.input_counts : task.output_counts;
  if (counts == nullptr) return task.count == 0;
  return std::all_of(counts, counts + ranks, [](uint64_t count) { return count == 0; });
}

Routine RunUnchecked(Team& team, const plait_task& task) {
  if (team.Supports(task)) {
    co_await team.PostNative(task);
  } else if (team.topology() != nullptr) {
    co_await RunInTwoLevels(team, task);
  } else {
    co_await RunFlat(team, task);
  }
}

Routine CompareCalls(Team& team, const plait_task& task) {
  if (!team.tuning().self_checking) {
    co_return co_await CompareFingerprints(team, *task.fingerprint);
  }
  // The plugin must do it: a rank that made a different call may be running that natively, and only
  // the plugin's own check would meet it.
  const plait_task barrier{
      .kind = PLAIT_BARRIER, .scale = 1, .element_bytes = 1, .fingerprint = task.fingerprint};
  co_await team.PostNative(barrier);
}

Routine CheckCollective(Team& team, const plait_task& task) {
  const Tuning& tuning = team.tuning();
  if (tuning.self_checking || tuning.check || task.kind == PLAIT_BARRIER) {
    co_await CompareCalls(team, task);
  }
  if ((tuning.check || tuning.self_checking) && kKinds[task.kind].counted()) {
    co_await CompareCounts(team, task);
  }
}

Routine RunCollective(Team& team, const plait_task& task) {
  co_await CheckCollective(team, task);
  if (!IsEmpty(task, team.size())) co_await RunUnchecked(team, task);
}

}  // namespace plait::core
