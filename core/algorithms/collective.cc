// Decides who checks a collective and who runs it.
#include <algorithm>

#include "core/algorithms/two_level.h"
#include "core/operation/traits.h"

namespace plait::core {
namespace {

Routine RunOnOneHost(Context& context, const plait_task& task) { co_await context.PostLocal(task); }

Routine RunInTwoLevels(Context& context, const plait_task& task) {
  const Topology& hosts = *context.hosts();
  if (hosts.count() == 1) return RunOnOneHost(context, task);
  if (hosts.largest() == 1 || PartialsMayOverflow(task)) return RunFlat(context, task);
  switch (task.kind) {
    case PLAIT_BROADCAST:
      return TwoLevelBroadcast(context, task);
    case PLAIT_ALLREDUCE:
      return TwoLevelAllreduce(context, task);
    case PLAIT_REDUCE:
      return TwoLevelReduce(context, task);
    case PLAIT_ALLGATHER:
    case PLAIT_ALLGATHERV:
      return TwoLevelAllgather(context, task);
    case PLAIT_REDUCE_SCATTER:
    case PLAIT_REDUCE_SCATTERV:
      return TwoLevelReduceScatter(context, task);
    default:
      return TwoLevelDelivery(context, task);
  }
}

}  // namespace

Routine RunFlat(Context& context, const plait_task& task) {
  switch (task.kind) {
    case PLAIT_BROADCAST:
      return Broadcast(context, task);
    case PLAIT_ALLREDUCE:
      return Allreduce(context, task);
    case PLAIT_REDUCE:
      return Reduce(context, task);
    case PLAIT_ALLGATHER:
    case PLAIT_ALLGATHERV:
      return Allgather(context, task);
    case PLAIT_GATHER:
    case PLAIT_GATHERV:
      return Gather(context, task);
    case PLAIT_SCATTER:
    case PLAIT_SCATTERV:
      return Scatter(context, task);
    case PLAIT_REDUCE_SCATTER:
    case PLAIT_REDUCE_SCATTERV:
      return ReduceScatter(context, task);
    case PLAIT_ALLTOALL:
    case PLAIT_ALLTOALLV:
      return Alltoall(context, task);
    default:
      return CompareFingerprints(context, *task.fingerprint);
  }
}

bool IsEmpty(const plait_task& task, int ranks) {
  if (task.kind == PLAIT_ALLTOALLV) return false;  // No rank knows all of its counts.
  const uint64_t* counts = task.input_counts != nullptr ? task.input_counts : task.output_counts;
  if (counts == nullptr) return task.count == 0;
  return std::all_of(counts, counts + ranks, [](uint64_t count) { return count == 0; });
}

Routine RunUnchecked(Context& context, const plait_task& task) {
  if (context.Supports(task)) {
    co_await context.PostNative(task);
  } else if (context.hosts() != nullptr) {
    co_await RunInTwoLevels(context, task);
  } else {
    co_await RunFlat(context, task);
  }
}

Routine CompareCalls(Context& context, const plait_task& task) {
  if (!context.tuning().self_checking) {
    co_return co_await CompareFingerprints(context, *task.fingerprint);
  }
  // Through the plugin, or it could not meet a rank whose mistaken call runs natively.
  const plait_task barrier{
      .kind = PLAIT_BARRIER, .scale = 1, .element_bytes = 1, .fingerprint = task.fingerprint};
  co_await context.PostNative(barrier);
}

Routine CheckCollective(Context& context, const plait_task& task) {
  const Tuning& tuning = context.tuning();
  if (tuning.self_checking || tuning.check || task.kind == PLAIT_BARRIER) {
    co_await CompareCalls(context, task);
  }
  if ((tuning.check || tuning.self_checking) && kKinds[task.kind].counted()) {
    co_await CompareCounts(context, task);
  }
}

Routine RunCollective(Context& context, const plait_task& task) {
  co_await CheckCollective(context, task);
  if (!IsEmpty(task, context.size())) co_await RunUnchecked(context, task);
}

}  // namespace plait::core
