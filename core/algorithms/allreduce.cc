// Small buffers use recursive doubling, in about log2 N rounds. Large ones use a reduce-scatter and
// an allgather around the ring, in which a rank sends 2 (N - 1) / N of the buffer.
#include <bit>

#include "core/algorithms/algorithms.h"
#include "core/algorithms/reducer.h"
#include "core/operation/blocks.h"

namespace plait::core {

// The first 2^k ranks exchange with a partner at each distance. Each extra rank first sends its
// data to one of those, and gets the result back at the end. Partners combine in the same order, so
// all ranks get the same bits.
Routine DoublingAllreduce(Team& team, const plait_task& task, ConstBytes input, Bytes output) {
  Reducer reducer(team, task);
  const int rank = team.rank();
  const int power = static_cast<int>(std::bit_floor<unsigned>(team.size()));
  if (team.size() == 1) co_return co_await reducer.Finish(input.data(), output);
  if (rank >= power) {
    team.Send(rank - power, input);
    co_await team.Post();
    team.Recv(rank - power, output);
    co_await team.Post();
    co_return;
  }

  const Bytes theirs = team.Scratch(input.size());
  const bool has_extra = rank + power < team.size();
  ConstBytes mine = input;
  if (has_extra) {
    team.Recv(rank + power, theirs);
    co_await team.Post();
    co_await reducer.Combine(mine.data(), theirs.data(), output, false);
    mine = output;
  }
  for (int distance = 1; distance < power; distance *= 2) {
    const int partner = rank ^ distance;
    team.Recv(partner, theirs);
    team.Send(partner, mine);
    co_await team.Post();
    const void* lower = rank < partner ? mine.data() : theirs.data();
    const void* upper = rank < partner ? theirs.data() : mine.data();
    co_await reducer.Combine(lower, upper, output, distance * 2 == power);
    mine = output;
  }
  if (has_extra) team.Send(rank + power, output);
  co_await team.Post();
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
  if (Input(task).size() <= team.tuning().small_bytes && !PartialsMayOverflow(task)) {
    co_return co_await DoublingAllreduce(team, task, Input(task), Output(task));
  }
  const AllreducePhases phases = SplitAllreduce(
      task, team.HostArray<uint64_t>(uint64_t{2} * team.size()), team.rank(), team.size());
  co_await ReduceScatter(team, phases.scatter);
  co_await Allgather(team, phases.gather);
}

}  // namespace plait::core
