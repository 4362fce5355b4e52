// Decides who checks a collective and who runs it.
#include <algorithm>

#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/two_level.h"
#include "core/operation/blocks.h"
#include "core/operation/traits.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

using Algorithm = Routine (*)(Team& team, const plait_task& task);

struct Algorithms {
  Algorithm flat;  // Treats all ranks alike, whatever their hosts.
  Algorithm two_level;
  bool carries_check = false;  // Both see to a pending mismatch check.
  bool uses_link = false;      // Above small_bytes.
};

Algorithms AlgorithmsFor(plait_kind kind) {
  switch (kind) {
    case PLAIT_BARRIER:
      return {Barrier, Barrier};
    case PLAIT_BROADCAST:
      return {Broadcast, TwoLevelBroadcast, true, true};
    case PLAIT_ALLREDUCE:
      return {Allreduce, TwoLevelAllreduce, true, true};
    case PLAIT_REDUCE:
      return {Reduce, TwoLevelReduce, true};
    case PLAIT_ALLGATHER:
    case PLAIT_ALLGATHERV:
      return {Allgather, TwoLevelAllgather, true, true};
    case PLAIT_GATHER:
    case PLAIT_GATHERV:
      return {Gather, TwoLevelExchange};
    case PLAIT_SCATTER:
    case PLAIT_SCATTERV:
      return {Scatter, TwoLevelExchange};
    case PLAIT_REDUCE_SCATTER:
    case PLAIT_REDUCE_SCATTERV:
      return {ReduceScatter, TwoLevelReduceScatter, true, true};
    case PLAIT_ALLTOALL:
    case PLAIT_ALLTOALLV:
      return {Alltoall, TwoLevelExchange};
    default:
      Fail(PLAIT_ERROR_UNSUPPORTED, "the core has no algorithm for ", kKinds[kind].name);
  }
}

bool NeedsMeasurement(const Team& team, const plait_task& task) {
  if (team.link().known() || team.tuning().fewest_rounds || !AlgorithmsFor(task.kind).uses_link) {
    return false;
  }
  const KindTraits& kind = kKinds[task.kind];
  const uint64_t bytes = kind.input != Shape::kOne    ? InputBlocks(task).Total(team.size())
                         : kind.output != Shape::kOne ? OutputBlocks(task).Total(team.size())
                                                      : task.count * task.element_bytes;
  const int hosts = team.topology() != nullptr ? team.topology()->count() : team.size();
  return hosts > 1 && bytes > team.tuning().small_bytes;
}

}  // namespace

Routine RunFlat(Team& team, const plait_task& task) {
  return AlgorithmsFor(task.kind).flat(team, task);
}

bool IsEmpty(const plait_task& task, int ranks) {
  if (task.kind == PLAIT_ALLTOALLV) return false;  // No rank knows all of its counts.
  const uint64_t* counts = SharedCounts(task);
  if (counts == nullptr) return task.count == 0;
  return std::all_of(counts, counts + ranks, [](uint64_t count) { return count == 0; });
}

Routine RunUnchecked(Team& team, const plait_task& task) {
  const Topology* const hosts = team.topology();
  const bool one_host = hosts == nullptr || hosts->count() == 1;
  if (team.Supports(task)) {
    co_await FinishCheck(team);
    co_return co_await team.PostNative(task);
  }
  if (one_host && team.SupportsLocally(task)) {
    co_await FinishCheck(team);
    co_return co_await team.PostLocal(task);
  }
  if (NeedsMeasurement(team, task)) {
    co_await FinishCheck(team);
    co_await MeasureLink(team, task);
  }
  const Algorithms algorithms = AlgorithmsFor(task.kind);
  const bool one_level = one_host || hosts->largest() == 1;
  const bool overflows = PartialsMayOverflow(task);
  // A flat algorithm on two levels does not have the check's pattern.
  if (!algorithms.carries_check || (overflows && !one_level)) co_await FinishCheck(team);
  const Algorithm algorithm = one_level || overflows ? algorithms.flat : algorithms.two_level;
  co_await algorithm(team, task);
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
  const Tuning& tuning = team.tuning();
  const bool empty = IsEmpty(task, team.size());
  if (tuning.check && !tuning.self_checking && !empty && !kKinds[task.kind].counted()) {
    MismatchCheck check(team, *task.fingerprint);
    co_await check.Begin();
    co_return co_await RunUnchecked(check.team(), task);
  }
  co_await CheckCollective(team, task);
  if (!empty) co_await RunUnchecked(team, task);
}

}  // namespace plait::core
