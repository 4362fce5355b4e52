// The two-level collectives with a block for each rank. Rail j carries the block of each host's
// j-th rank. A rank on a small host serves several rails, in rising order, as all ranks do.
#include "core/algorithms/local.h"
#include "core/algorithms/two_level.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// Bounds the partial results that a rank holds in a reduce-scatter.
constexpr uint64_t kPiecesOfScratch = 16;

// A range of elements of every block.
struct Slice {
  uint64_t start = 0;
  uint64_t count = UINT64_MAX;
};

// The count and offset of a rank's block.
template <typename Byte>
std::pair<uint64_t, uint64_t> Extent(const Blocks<Byte>& blocks, int rank, Slice slice = {}) {
  const uint64_t count = blocks.bytes(rank) / blocks.element_bytes;
  if (count <= slice.start) return {0, 0};
  return {std::min(slice.count, count - slice.start),
          (blocks.counts != nullptr ? blocks.offsets[rank] : rank * count) + slice.start};
}

// Likewise for a host's j-th rank, which it may not have.
template <typename Byte>
std::pair<uint64_t, uint64_t> Extent(const Blocks<Byte>& blocks, const Topology& hosts, int host,
                                     int rail, Slice slice = {}) {
  if (rail >= hosts.size(host)) return {0, 0};
  return Extent(blocks, hosts.members(host)[rail], slice);
}

// Through each host's first rank, with every host padded to the size of the largest.
Routine SmallAllgather(Context& context, const plait_task& task) {
  const Topology& hosts = *context.hosts();
  const bool leads = hosts.local_rank() == 0;
  const uint64_t block = Input(task).size();
  const Bytes all = context.Scratch(block * hosts.largest() * hosts.count());
  std::byte* const own = Piece(all, hosts.own(), block * hosts.largest()).data();
  co_await context.PostLocal(
      LocalStep(task, PLAIT_GATHER, task.input, leads ? own : nullptr, task.count));
  if (leads) {
    const plait_task far =
        LocalStep(task, PLAIT_ALLGATHER, own, all.data(), task.count * hosts.largest());
    const Context::Among among(context, Rail(context, 0));
    co_await Allgather(context, far);
  }
  co_await LocalBroadcast(context, task, all);
  for (int rank = 0; rank < context.size(); ++rank) {
    Copy(Piece(all, hosts.HostOf(rank) * hosts.largest() + hosts.LocalRankOf(rank), block),
         OutputBlocks(task)[rank]);
  }
}

Routine SmallReduceScatter(Context& context, const plait_task& task) {
  const Bytes reduced = context.Scratch(Output(task).size() * context.size());
  plait_task whole = task;
  whole.output = reduced.data();
  whole.count *= context.size();
  co_await TwoLevelAllreduce(context, whole);
  Copy(Piece(reduced, context.rank(), Output(task).size()), Output(task));
}

// A buffer's blocks for this host's ranks, by local rank, and for the others, by rank.
template <typename Byte>
std::pair<Layout, Layout> SplitByHost(Context& context, const Blocks<Byte>& blocks) {
  const Topology& hosts = *context.hosts();
  const Layout near(context, hosts.local_size());
  const Layout far(context, context.size());
  for (int rank = 0; rank < context.size(); ++rank) {
    const bool local = hosts.HostOf(rank) == hosts.own();
    far.Set(rank, local ? std::pair<uint64_t, uint64_t>() : Extent(blocks, rank));
    if (local) near.Set(hosts.LocalRankOf(rank), Extent(blocks, rank));
  }
  return {near, far};
}

}  // namespace

Routine TwoLevelAllgather(Context& context, const plait_task& task) {
  if (SmallBlocks(context, task)) co_return co_await SmallAllgather(context, task);
  const Topology& hosts = *context.hosts();
  const auto blocks = OutputBlocks(task);
  const Layout far(context, hosts.count());
  for (int rail = hosts.local_rank(); rail < hosts.largest(); rail += hosts.local_size()) {
    for (int host = 0; host < hosts.count(); ++host) {
      far.Set(host, Extent(blocks, hosts, host, rail));
    }
    plait_task gather = far.AsOutputOf(task);
    gather.count = far.counts[hosts.own()];
    const Context::Among among(context, Rail(context, rail));
    co_await RingAllgather(context, gather);
  }

  const Layout near(context, hosts.local_size());
  for (int host = 0; host < hosts.count() && hosts.local_size() > 1; ++host) {
    for (int first = 0; first < hosts.size(host); first += hosts.local_size()) {
      for (int i = 0; i < hosts.local_size(); ++i) {
        near.Set(i, Extent(blocks, hosts, host, first + i));
      }
      if (near.empty()) continue;
      plait_task gather = near.AsOutputOf(
          LocalStep(task, PLAIT_ALLGATHERV, nullptr, task.output, near.counts[hosts.local_rank()]));
      gather.input = OutputBlocks(gather)[hosts.local_rank()].data();
      co_await context.PostLocal(gather);
    }
  }
}

// The mirror image, a slice of every block at a time.
Routine TwoLevelReduceScatter(Context& context, const plait_task& task) {
  if (SmallBlocks(context, task)) co_return co_await SmallReduceScatter(context, task);
  const Topology& hosts = *context.hosts();
  const auto blocks = InputBlocks(task);
  const uint64_t longest = blocks.Longest(context.size()) / task.element_bytes;
  const uint64_t most_partials = PieceCount(hosts.largest(), hosts.smallest()) * hosts.count();
  const uint64_t step = std::clamp<uint64_t>(
      kPiecesOfScratch * context.tuning().piece_bytes / most_partials / task.element_bytes, 1,
      longest);
  const uint64_t step_bytes = step * task.element_bytes;
  const Bytes partials = context.Scratch(most_partials * step_bytes);
  const auto partial = [&](int rail, int host) {
    return Piece(partials, rail / hosts.local_size() * hosts.count() + host, step_bytes).data();
  };
  const Layout near(context, hosts.local_size());
  const Layout far(context, hosts.count());
  std::pmr::vector<std::span<const int>> rails(context.pool());
  for (int rail = hosts.local_rank(); rail < hosts.largest(); rail += hosts.local_size()) {
    rails.emplace_back(Rail(context, rail));
  }

  for (Slice slice{0, step}; slice.start < longest; slice.start += step) {
    for (int host = 0; host < hosts.count(); ++host) {
      for (int first = 0; first < hosts.size(host); first += hosts.local_size()) {
        for (int i = 0; i < hosts.local_size(); ++i) {
          near.Set(i, Extent(blocks, hosts, host, first + i, slice));
        }
        if (near.empty()) continue;
        co_await context.PostLocal(
            near.AsInputOf(LocalStep(task, PLAIT_REDUCE_SCATTERV, task.input, partial(first, host),
                                     near.counts[hosts.local_rank()])));
      }
    }
    for (int rail = hosts.local_rank(); rail < hosts.largest(); rail += hosts.local_size()) {
      for (int host = 0; host < hosts.count(); ++host) {
        far.Set(host, {Extent(blocks, hosts, host, rail, slice).first, host * step});
      }
      if (far.empty()) continue;
      plait_task scatter = far.AsInputOf(task);
      scatter.input = partial(rail, 0);
      scatter.output = Piece(Output(task), slice.start / step, step_bytes).data();
      scatter.count = far.counts[hosts.own()];
      const Context::Among among(context, rails[rail / hosts.local_size()]);
      co_await ReduceScatter(context, scatter);
    }
  }
}

// Blocks that stay on their host go through shm, while the rest go straight to their ranks.
Routine TwoLevelDelivery(Context& context, const plait_task& task) {
  const Topology& hosts = *context.hosts();
  const KindTraits& kind = kKinds[task.kind];
  if (SmallBlocks(context, task) || (kind.rooted() && hosts.HostOf(task.peer) != hosts.own())) {
    co_return co_await RunFlat(context, task);
  }
  const plait_kind counted_kind = kind.counted() ? task.kind : task.kind + 1;
  plait_task near =
      LocalStep(task, counted_kind, task.input, task.output, kind.rooted() ? task.count : 0,
                kind.rooted() ? hosts.LocalRankOf(task.peer) : 0);
  plait_task far = task;
  far.count = 0;
  bool any_near = !kind.rooted();
  if (kind.input != Shape::kOne) {
    const auto [near_blocks, far_blocks] = SplitByHost(context, InputBlocks(task));
    near = near_blocks.AsInputOf(near);
    far = far_blocks.AsInputOf(far);
    any_near |= !near_blocks.empty();
  }
  if (kind.output != Shape::kOne) {
    const auto [near_blocks, far_blocks] = SplitByHost(context, OutputBlocks(task));
    near = near_blocks.AsOutputOf(near);
    far = far_blocks.AsOutputOf(far);
    any_near |= !near_blocks.empty();
  }
  const Context::Round beside = any_near ? context.PostLocal(near) : Context::Round();
  co_await RunFlat(context, far);
  co_await beside;
}

}  // namespace plait::core
