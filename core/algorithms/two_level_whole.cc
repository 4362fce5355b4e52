// The two-level collectives on one whole buffer. They work through it in chunks, so that shm moves
// one chunk while the network moves another.
#include "core/algorithms/local.h"
#include "core/algorithms/two_level.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// In a chunk of a broadcast or a reduce: enough to keep a pipeline across the hosts full.
constexpr uint64_t kPiecesPerChunk = 16;
// In each host's block of a rail's share of a chunk: the ring has two under way.
constexpr uint64_t kPiecesPerBlock = 2;

// The same operation on a part of its buffers. Empty past the end.
plait_task Chunk(const plait_task& task, uint64_t index, uint64_t bytes) {
  const uint64_t total = task.count * task.element_bytes;
  const uint64_t start = std::min(index * bytes, total);
  plait_task chunk = task;
  chunk.count = std::min(bytes, total - start) / task.element_bytes;
  chunk.input = Piece(Input(task), index, bytes).data();
  chunk.output = Piece(Output(task), index, bytes).data();
  return chunk;
}

// The first rank of each host, but the root on its own host.
std::span<const int> Delegates(Context& context, int root) {
  const std::span<int> ranks = Rail(context, 0);
  ranks[context.hosts()->HostOf(root)] = root;
  return ranks;
}

Routine SmallAllreduce(Context& context, const plait_task& task) {
  const bool leads = context.hosts()->local_rank() == 0;
  co_await context.PostLocal(
      LocalStep(task, PLAIT_REDUCE, task.input, leads ? task.output : nullptr, task.count));
  if (leads) {
    const Context::Among among(context, Rail(context, 0));
    co_await DoublingAllreduce(context, task, Output(task), Output(task));
  }
  co_await LocalBroadcast(context, task, Output(task));
}

}  // namespace

// Each host reduces a chunk into shares, one for each rank of the smallest host. Each rail
// allreduces its share, and the hosts gather the shares again.
Routine TwoLevelAllreduce(Context& context, const plait_task& task) {
  const uint64_t bytes = Input(task).size();
  if (bytes <= context.tuning().small_bytes) co_return co_await SmallAllreduce(context, task);
  const Topology& hosts = *context.hosts();
  const int rails = hosts.smallest();
  const uint64_t chunk_bytes =
      context.tuning().piece_bytes * kPiecesPerBlock * hosts.count() * rails;
  const uint64_t chunks = PieceCount(bytes, chunk_bytes);
  const auto near_layout = context.ScratchOf<uint64_t>(uint64_t{2} * hosts.local_size());
  const auto far_layout = context.ScratchOf<uint64_t>(uint64_t{2} * hosts.count());
  const std::span<const int> rail = Rail(context, hosts.local_rank());
  const auto near = [&](uint64_t index) {
    const plait_task chunk = Chunk(task, index, chunk_bytes);
    return Halve(LocalStep(task, PLAIT_ALLREDUCE, chunk.input, chunk.output, chunk.count),
                 near_layout, hosts.local_rank(), rails);
  };

  co_await context.PostLocal(near(0).scatter);
  for (uint64_t index = 0; index < chunks; ++index) {
    const plait_task reduced = near(index).scatter;
    plait_task share = task;
    share.input = share.output = reduced.output;
    share.count = reduced.count;
    const Halves far = Halve(share, far_layout, hosts.own(), hosts.count());

    Context::Round beside;
    if (index > 0) beside = context.PostLocal(near(index - 1).gather);
    if (share.count != 0) {
      const Context::Among among(context, rail);
      co_await ReduceScatter(context, far.scatter);
    }
    co_await std::exchange(beside, {});
    if (index + 1 < chunks) beside = context.PostLocal(near(index + 1).scatter);
    if (share.count != 0) {
      const Context::Among among(context, rail);
      co_await RingAllgather(context, far.gather);
    }
    co_await beside;
  }
  co_await context.PostLocal(near(chunks - 1).gather);
}

Routine TwoLevelBroadcast(Context& context, const plait_task& task) {
  const Topology& hosts = *context.hosts();
  const std::span<const int> delegates = Delegates(context, task.peer);
  const int local_root = hosts.LocalRankOf(delegates[hosts.own()]);
  const uint64_t chunk_bytes = context.tuning().piece_bytes * kPiecesPerChunk;
  Context::Round beside;
  for (uint64_t index = 0; index < PieceCount(Output(task).size(), chunk_bytes); ++index) {
    plait_task chunk = Chunk(task, index, chunk_bytes);
    chunk.peer = hosts.HostOf(task.peer);
    if (hosts.local_rank() == local_root) {
      const Context::Among among(context, delegates);
      co_await Broadcast(context, chunk);
    }
    co_await beside;
    beside = LocalBroadcast(context, task, Output(chunk), local_root);
  }
  co_await beside;
}

Routine TwoLevelReduce(Context& context, const plait_task& task) {
  const Topology& hosts = *context.hosts();
  const std::span<const int> delegates = Delegates(context, task.peer);
  const int local_root = hosts.LocalRankOf(delegates[hosts.own()]);
  const bool delegate = hosts.local_rank() == local_root;
  const uint64_t bytes = Input(task).size();
  const uint64_t chunk_bytes = std::min(context.tuning().piece_bytes * kPiecesPerChunk, bytes);
  const uint64_t chunks = PieceCount(bytes, chunk_bytes);
  const Bytes partials = context.Scratch(delegate ? 2 * chunk_bytes : 0);
  const auto partial = [&](uint64_t index) {
    return delegate ? Piece(partials, index % 2, chunk_bytes).data() : nullptr;
  };
  const auto reduce_locally = [&](uint64_t index) {
    const plait_task chunk = Chunk(task, index, chunk_bytes);
    return context.PostLocal(
        LocalStep(task, PLAIT_REDUCE, chunk.input, partial(index), chunk.count, local_root));
  };

  Context::Round beside = reduce_locally(0);
  for (uint64_t index = 0; index < chunks; ++index) {
    co_await beside;
    if (index + 1 < chunks) beside = reduce_locally(index + 1);
    if (!delegate) continue;
    plait_task chunk = Chunk(task, index, chunk_bytes);
    chunk.input = partial(index);
    chunk.peer = hosts.HostOf(task.peer);
    const Context::Among among(context, delegates);
    co_await Reduce(context, chunk);
  }
}

}  // namespace plait::core
