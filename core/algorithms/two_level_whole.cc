// The two-level collectives on one whole buffer. They work through it in chunks, so that shm moves
// one chunk while the network moves another.
#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/two_level.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// One rank of each host: its first, or the root on the root's host.
std::span<const int> Leaders(Team& team, int root) {
  const std::span<int> ranks = Rail(team, 0);
  ranks[team.topology()->HostOf(root)] = root;
  return ranks;
}

// Through each host's first rank. It also serves as a reduce, in which only the root has an output.
Routine SmallAllreduce(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  const HostResult result(team, Input(task).size());
  plait_task remote = task;
  remote.output = result.data.data();
  if (hosts.local_size() > 1) {
    remote.input = remote.output;
    co_await team.PostLocal(LocalStep(task, PLAIT_REDUCE, task.input,
                                      hosts.local_rank() == 0 ? remote.output : nullptr,
                                      task.count));
  }
  co_await ShareWithHost(team, OnFirstRail(team, BeginAllreduce, remote), result);
  if (task.output != nullptr) team.Copy(result.data, Output(task));
}

// Through each host's first rank, since those carry the mismatch check.
Routine SmallBroadcast(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  const HostResult result(team, Output(task).size());
  const bool is_root = team.rank() == task.peer;
  if (is_root) team.Copy(Input(task), result.data);
  if (hosts.HostOf(task.peer) == hosts.own() && hosts.LocalRankOf(task.peer) != 0) {
    co_await LocalBroadcast(team, task, result.data, hosts.LocalRankOf(task.peer));
  }
  plait_task remote = task;
  remote.input = remote.output = result.data.data();
  remote.peer = hosts.HostOf(task.peer);
  co_await ShareWithHost(team, OnFirstRail(team, Broadcast, remote), result);
  team.Copy(is_root ? Input(task) : result.data, Output(task));
}

}  // namespace

// Each host reduces a chunk into shares, one for each rank of the smallest host. Each rail
// allreduces its share, and the hosts gather the shares again.
Routine TwoLevelAllreduce(Team& team, const plait_task& task) {
  const uint64_t bytes = Input(task).size();
  if (bytes <= team.tuning().small_bytes) co_return co_await SmallAllreduce(team, task);
  const Topology& hosts = *team.topology();
  const int rails = hosts.smallest();
  const uint64_t chunk_bytes = ChunkBytes(team, hosts.count()) * rails;
  const uint64_t chunks = PieceCount(bytes, chunk_bytes);
  const auto layout = team.HostArray<uint64_t>(uint64_t{2} * hosts.local_size());
  const auto local = [&](uint64_t index) {
    const plait_task chunk = Chunk(task, index, chunk_bytes);
    return SplitAllreduce(LocalStep(task, PLAIT_ALLREDUCE, chunk.input, chunk.output, chunk.count),
                          layout, hosts.local_rank(), rails);
  };
  const HostResult no_result(team, 0);
  // The output is not written until the check has ended.
  plait_task first = local(0).scatter;
  if (CheckIsPending(team) && first.count != 0) {
    first.output = team.Scratch(Output(first).size()).data();
  }
  Team across_hosts(team, Rail(team, hosts.local_rank()));

  co_await team.PostLocal(first);
  for (uint64_t index = 0; index < chunks; ++index) {
    const plait_task reduced = local(index).scatter;
    plait_task share = task;
    share.input = index == 0 ? first.output : reduced.output;
    share.output = reduced.output;
    share.count = reduced.count;

    Routine begin = share.count != 0 ? BeginAllreduce(across_hosts, share) : Routine();
    if (index == 0) {
      co_await ShareWithHost(team, std::move(begin), no_result);
    } else {
      const Executor::Round overlapped = team.PostLocal(local(index - 1).gather);
      co_await begin;
      co_await overlapped;
    }
    Executor::Round overlapped;
    if (index + 1 < chunks) overlapped = team.PostLocal(local(index + 1).scatter);
    if (share.count != 0) co_await EndAllreduce(across_hosts, share);
    co_await overlapped;
  }
  co_await team.PostLocal(local(chunks - 1).gather);
}

Routine TwoLevelBroadcast(Team& team, const plait_task& task) {
  if (CheckIsPending(team) && IsLatencyBound(team, Output(task).size())) {
    co_return co_await SmallBroadcast(team, task);
  }
  co_await FinishCheck(team);
  const Topology& hosts = *team.topology();
  const std::span<const int> leaders = Leaders(team, task.peer);
  const int local_root = hosts.LocalRankOf(leaders[hosts.own()]);
  const uint64_t chunk_bytes = StepBytes(team) * kPiecesPerChunk;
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
  if (Input(task).size() <= team.tuning().small_bytes)
    co_return co_await SmallAllreduce(team, task);
  co_await FinishCheck(team);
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
