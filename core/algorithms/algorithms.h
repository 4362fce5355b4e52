// The collectives, built from sends and receives. Each picks its algorithm from what all ranks
// agree on. The team and the task must outlive the routine.
#pragma once

#include "core/executor/team.h"
#include "core/operation/traits.h"
#include "core/settings/settings.h"

namespace plait::core {

// Checks the call against the other ranks', then runs it in the plugin or from the parts below.
Routine RunCollective(Team& team, const plait_task& task);
// Only the check.
Routine CheckCollective(Team& team, const plait_task& task);
// Compares fingerprints, in the plugin if that is self-checking. It is also a barrier.
Routine CompareCalls(Team& team, const plait_task& task);
// Whether the collective moves no data on any rank.
bool IsEmpty(const plait_task& task, int ranks);

// Throws on every rank unless all have the same fingerprint. Also serves as the barrier.
Routine CompareFingerprints(Team& team, const plait_fingerprint& own);
// Throws on every rank unless the counts of a "V" collective fit together.
Routine CompareCounts(Team& team, const plait_task& task);

Routine Barrier(Team& team, const plait_task& task);
Routine Broadcast(Team& team, const plait_task& task);
Routine Reduce(Team& team, const plait_task& task);
Routine Allreduce(Team& team, const plait_task& task);
Routine ReduceScatter(Team& team, const plait_task& task);
Routine Allgather(Team& team, const plait_task& task);
Routine Gather(Team& team, const plait_task& task);
Routine Scatter(Team& team, const plait_task& task);
Routine Alltoall(Team& team, const plait_task& task);

// Shared by the above.

// A collective on the core's own 64-bit words, as a step of the collective `whole`.
plait_task Uint64Task(plait_kind kind, const void* input, void* output, uint64_t count,
                      const plait_task& whole);
// Runs in the plugin if it can, and without the mismatch check.
Routine RunUnchecked(Team& team, const plait_task& task);
// Builds it from sends and receives alone.
Routine RunFlat(Team& team, const plait_task& task);
Routine DoublingAllreduce(Team& team, const plait_task& task, ConstBytes input, Bytes output);
Routine DirectReduceScatter(Team& team, const plait_task& task);
Routine DirectExchange(Team& team, const plait_task& task);

// In round k, a rank sends `own` to the rank 2^k ahead, receives into `heard`, and calls `merge` to
// fold that into `own`. After ceil(log2 N) rounds it has heard of every rank, of some twice.
template <typename Merge>
Routine Disseminate(Team& team, ConstBytes own, Bytes heard, Merge merge) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    team.Recv(team.RankAt(-distance), heard);
    team.Send(team.RankAt(distance), own);
    co_await team.Post();
    merge();
  }
}

// An allreduce as a reduce-scatter into its output, and an allgather in place.
struct AllreducePhases {
  plait_task scatter;
  plait_task gather;
};
// The first `owners` ranks get equal blocks. `layout` has two entries for each rank, and must
// outlive the tasks.
AllreducePhases SplitAllreduce(const plait_task& allreduce, std::span<uint64_t> layout, int rank,
                               int owners);

// Whether a partial result, sent on in the task's own type, could overflow where the final one does
// not. An average of float16 gradients easily does.
inline bool PartialsMayOverflow(const plait_task& task) {
  return kTypes[task.type].narrow_range && (task.reduction == PLAIT_AVERAGE || task.scale != 1);
}

inline bool ReducesDirectly(const Team& team, const plait_task& task) {
  return team.tuning().fewest_rounds || PartialsMayOverflow(task);
}

// Whether a collective with a block of `count` for each rank is small enough to pack.
inline bool SmallBlocks(const Team& team, const plait_task& task) {
  return task.input_counts == nullptr && task.output_counts == nullptr &&
         task.count * task.element_bytes * team.size() <= team.tuning().small_bytes;
}

}  // namespace plait::core
