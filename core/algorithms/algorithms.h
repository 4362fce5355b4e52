// The collectives, built from sends and receives. Each picks its algorithm from what all ranks
// agree on. The team and the task must outlive the routine.
#pragma once

#include "core/algorithms/choice.h"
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
// Runs in the plugin if it can. It starts no mismatch check, but ends the team's.
Routine RunUnchecked(Team& team, const plait_task& task);
// Builds it from sends and receives alone.
Routine RunFlat(Team& team, const plait_task& task);
// Times the network, and gives every rank the figures that are not pinned.
Routine MeasureLink(Team& team, const plait_task& whole);
Routine DoublingAllreduce(Team& team, const plait_task& task, ConstBytes input, Bytes output);
Routine DirectReduceScatter(Team& team, const plait_task& task);
Routine DirectExchange(Team& team, const plait_task& task);

// The same operation on a part of its buffers. Empty past the end.
inline plait_task Chunk(const plait_task& task, uint64_t index, uint64_t bytes) {
  plait_task chunk = task;
  chunk.count = PieceBytes(task.count * task.element_bytes, index, bytes) / task.element_bytes;
  chunk.input = Piece(Input(task), index, bytes).data();
  chunk.output = Piece(Output(task), index, bytes).data();
  return chunk;
}

// An allreduce on the butterfly, in two phases. The first carries the mismatch check. If it has
// reduced the whole buffer, by doubling, the second has nothing to do.
Routine BeginAllreduce(Team& team, const plait_task& task);
Routine EndAllreduce(Team& team, const plait_task& task);

// An allreduce as a reduce-scatter into its output, and an allgather in place.
struct AllreducePhases {
  plait_task scatter;
  plait_task gather;
};
// The first `owners` ranks get equal blocks. `layout` has two entries for each rank, and must
// outlive the tasks.
AllreducePhases SplitAllreduce(const plait_task& allreduce, std::span<uint64_t> layout, int rank,
                               int owners);

}  // namespace plait::core
