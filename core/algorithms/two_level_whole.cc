// The two-level collectives on one whole buffer. They work through it in chunks, so that shm moves
// one chunk while the network moves another.
#include "core/algorithms/two_level.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// The same operation on a part of its buffers. Empty past the end.
plait_task Chunk(const plait_task& task, uint64_t index, uint64_t bytes) {
  plait_task chunk = task;
  chunk.count = PieceBytes(task.count * task.element_bytes, index, bytes) / task.element_bytes;
  chunk.input = Piece(Input(task), index, bytes).data();
  chunk.output = Piece(Output(task), index, bytes).data();
  return chunk;
}

// One rank of each host: its first, or the root on the root's host.
std::span<const int> Leaders(Team& team, int root) {
  const std::span<int> ranks = Rail(team, 0);
  ranks[team.topology()->HostOf(root)] = root;
  return ranks;
}

Routine SmallAllreduce(Team& team, const plait_task& task) {
  const bool leads = team.topology()->local_rank() == 0;
  co_await team.PostLocal(
      LocalStep(task, PLAIT_REDUCE, task.input, leads ? task.output : nullptr, task.count));
  if (leads) {
    Team across_hosts(team, Rail(team, 0));
    co_await DoublingAllreduce(across_hosts, task, Output(task), Output(task));
  }
  co_await LocalBroadcast(team, task, Output(task));
}

}  // namespace

// Each host reduces a chunk into shares, one for each rank of the smallest host. Each rail
// allreduces its share, and the hosts gather the shares again.
Routine TwoLevelAllreduce(Team& team, const plait_task& task) {
  const uint64_t bytes = Input(task).size();
  if (bytes <= team.tuning().small_bytes) co_return co_await SmallAllreduce(team, task);
  const Topology& hosts = *team.topology();
  const int rails = hosts.smallest();
  const uint64_t chunk_bytes = team.tuning().piece_bytes * kPiecesPerBlock * hosts.count() * rails;
  const uint64_t chunks = PieceCount(bytes, chunk_bytes);
  const auto local_layout = team.HostArray<uint64_t>(uint64_t{2} * hosts.local_size());
  const auto remote_layout = team.HostArray<uint64_t>(uint64_t{2} * hosts.count());
  const std::span<const int> rail = Rail(team, hosts.local_rank());
  const auto local = [&](uint64_t index) {
    const plait_task chunk = Chunk(task, index, chunk_bytes);
    return SplitAllreduce(LocalStep(task, PLAIT_ALLREDUCE, chunk.input, chunk.output, chunk.count),
                          local_layout, hosts.local_rank(), rails);
  };

  co_await team.PostLocal(local(0).scatter);
  for (uint64_t index = 0; index < chunks; ++index) {
    const plait_task reduced = local(index).scatter;
    plait_task share = task;
    share.input = share.output = reduced.output;
    share.count = reduced.count;
    const AllreducePhases remote = SplitAllreduce(share, remote_layout, hosts.own(), hosts.count());

    Executor::Round overlapped;
    if (index > 0) overlapped = team.PostLocal(local(index - 1).gather);
    if (share.count != 0) {
      Team across_hosts(team, rail);
      co_await ReduceScatter(across_hosts, remote.scatter);
    }
    co_await std::exchange(overlapped, {});
    if (index + 1 < chunks) overlapped = team.PostLocal(local(index + 1).scatter);
    if (share.count != 0) {
      Team across_hosts(team, rail);
      co_await Allgather(across_hosts, remote.gather);
    }
    co_await overlapped;
  }
  co_await team.PostLocal(local(chunks - 1).gather);
}

Routine TwoLevelBroadcast(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  const std::span<const int> leaders = Leaders(team, task.peer);
  const int local_root = hosts.LocalRankOf(leaders[hosts.own()]);
  const uint64_t chunk_bytes = team.tuning().piece_bytes * kPiecesPerChunk;
  Executor::Round overlapped;
  for (uint64_t index = 0; index < PieceCount(Output(task).size(), chunk_bytes); ++index) {
    plait_task chunk = Chunk(task, index, chunk_bytes);
    chunk.peer = hosts.HostOf(task.peer);
    if (hosts.local_rank() == local_root) {
      Team across_hosts(team, leaders);
      co_await Broadcast(across_hosts, chunk);
    }
    co_await overlapped;
    overlapped = LocalBroadcast(team, task, Output(chunk), local_root);
  }
  co_await overlapped;
}

Routine TwoLevelReduce(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  const std::span<const int> leaders = Leaders(team, task.peer);
  const int local_root = hosts.LocalRankOf(leaders[hosts.own()]);
  const bool leads = hosts.local_rank() == local_root;
  const uint64_t bytes = Input(task).size();
  const uint64_t chunk_bytes = std::min(team.tuning().piece_bytes * kPiecesPerChunk, bytes);
  const uint64_t chunks = PieceCount(bytes, chunk_bytes);
  const Bytes partials = team.Scratch(leads ? 2 * chunk_bytes : 0);
  const auto partial = [&](uint64_t index) {
    return leads ? Piece(partials, index % 2, chunk_bytes).data() : nullptr;
  };
  const auto reduce_locally = [&](uint64_t index) {
    const plait_task chunk = Chunk(task, index, chunk_bytes);
    return team.PostLocal(
        LocalStep(task, PLAIT_REDUCE, chunk.input, partial(index), chunk.count, local_root));
  };

  Executor::Round overlapped = reduce_locally(0);
  for (uint64_t index = 0; index < chunks; ++index) {
    co_await overlapped;
    if (index + 1 < chunks) overlapped = reduce_locally(index + 1);
    if (!leads) continue;
    plait_task chunk = Chunk(task, index, chunk_bytes);
    chunk.input = partial(index);
    chunk.peer = hosts.HostOf(task.peer);
    Team across_hosts(team, leaders);
    co_await Reduce(across_hosts, chunk);
  }
}

}  // namespace plait::core
