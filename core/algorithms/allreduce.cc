// Small buffers use recursive doubling, in ceil(log2 N) rounds. Larger ones use a reduce-scatter
// and an allgather, in which a rank sends 2 (N - 1) / N of the buffer: on the butterfly, or for the
// largest, around the ring.
#include "core/algorithms/algorithms.h"
#include "core/algorithms/halving.h"
#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/reducer.h"
#include "core/operation/blocks.h"

namespace plait::core {

// In each round the halves of a row swap their whole results.
Routine DoublingAllreduce(Team& team, const plait_task& task, ConstBytes input, Bytes output) {
  Reducer reducer(team, task);
  if (team.size() == 1) co_return co_await reducer.Finish(input.data(), output);
  const Executor::ScratchScope scope(team.executor());
  const Bytes theirs = team.Scratch(input.size());
  const Bytes partial = team.Scratch(team.size() > 2 ? input.size() : 0);
  ConstBytes mine = input;
  for (Butterfly round = Butterfly::BeforeFirst(team); round.Next(); mine = partial) {
    co_await Exchange(team, round, round.Swap(mine, theirs));
    co_await reducer.Merge(round, mine, theirs, round.last() ? output : partial);
  }
}

Routine BeginAllreduce(Team& team, const plait_task& task) {
  const Bytes output = Output(task);
  if (AllreducesByDoubling(team, output.size())) {
    return DoublingAllreduce(team, task, Input(task), output);
  }
  return HalvingReduceScatter(team, task, Input(task), OwnPart(team, output, task.element_bytes));
}

Routine EndAllreduce(Team& team, const plait_task& task) {
  if (AllreducesByDoubling(team, Output(task).size())) return {};
  return DoublingAllgather(team, Output(task), task.element_bytes);
}

AllreducePhases SplitAllreduce(const plait_task& allreduce, std::span<uint64_t> layout, int rank,
                               int owners) {
  const std::span<uint64_t> counts = layout.first(layout.size() / 2);
  const std::span<uint64_t> offsets = layout.last(layout.size() / 2);
  const uint64_t parts = owners;
  for (uint64_t block = 0, offset = 0; block < counts.size(); offset += counts[block++]) {
    counts[block] =
        block < parts ? allreduce.count / parts + (block < allreduce.count % parts ? 1 : 0) : 0;
    offsets[block] = offset;
  }
  auto [scatter, gather] = AllreducePhases{allreduce, allreduce};
  scatter.kind = PLAIT_REDUCE_SCATTERV;
  scatter.input_counts = gather.output_counts = counts.data();
  scatter.input_offsets = gather.output_offsets = offsets.data();
  scatter.count = gather.count = counts[rank];
  gather.kind = PLAIT_ALLGATHERV;
  gather.reduction = PLAIT_SUM;
  gather.input = scatter.output = OutputBlocks(gather)[rank].data();
  return {scatter, gather};
}

Routine Allreduce(Team& team, const plait_task& task) {
  const uint64_t bytes = Input(task).size();
  if (bytes <= team.tuning().small_bytes && !PartialsMayOverflow(task)) {
    co_return co_await DoublingAllreduce(team, task, Input(task), Output(task));
  }
  if (!ReducesDirectly(team, task) && !ReducesOnRing(team, bytes / team.size())) {
    const uint64_t chunk_bytes = ChunkBytes(team, team.size());
    for (uint64_t index = 0; index < PieceCount(bytes, chunk_bytes); ++index) {
      const plait_task chunk = Chunk(task, index, chunk_bytes);
      co_await BeginAllreduce(team, chunk);
      co_await EndAllreduce(team, chunk);
    }
    co_return;
  }
  const AllreducePhases phases = SplitAllreduce(
      task, team.HostArray<uint64_t>(uint64_t{2} * team.size()), team.rank(), team.size());
  co_await ReduceScatter(team, phases.scatter);
  co_await Allgather(team, phases.gather);
}

}  // namespace plait::core
