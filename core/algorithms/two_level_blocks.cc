// The two-level collectives with a block for each rank. Rail j carries the block of each host's
// j-th rank. A rank on a small host serves several rails, in rising order, as all ranks do.
#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/two_level.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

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

// The same for a host's rank on `rail`. Empty if the host has no such rank.
template <typename Byte>
std::pair<uint64_t, uint64_t> Extent(const Blocks<Byte>& blocks, const Topology& hosts, int host,
                                     int rail, Slice slice = {}) {
  if (rail >= hosts.size(host)) return {0, 0};
  return Extent(blocks, hosts.members(host)[rail], slice);
}

// Through each host's first rank, with every host padded to the size of the largest.
Routine SmallAllgather(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  const bool leads = hosts.local_rank() == 0;
  const uint64_t block = Input(task).size();
  const HostResult result(team, block * hosts.largest() * hosts.count());
  const Bytes all = result.data;
  std::byte* const own = Piece(all, hosts.own(), block * hosts.largest()).data();
  co_await team.PostLocal(
      LocalStep(task, PLAIT_GATHER, task.input, leads ? own : nullptr, task.count));
  const plait_task remote =
      LocalStep(task, PLAIT_ALLGATHER, own, all.data(), task.count * hosts.largest());
  co_await ShareWithHost(team, OnFirstRail(team, Allgather, remote), result);
  for (int rank = 0; rank < team.size(); ++rank) {
    team.Copy(Piece(all, hosts.HostOf(rank) * hosts.largest() + hosts.LocalRankOf(rank), block),
              OutputBlocks(task)[rank]);
  }
}

Routine SmallReduceScatter(Team& team, const plait_task& task) {
  const Bytes reduced = team.Scratch(Output(task).size() * team.size());
  plait_task whole = task;
  whole.output = reduced.data();
  whole.count *= team.size();
  co_await TwoLevelAllreduce(team, whole);
  team.Copy(Piece(reduced, team.rank(), Output(task).size()), Output(task));
}

// A buffer's blocks for this host's ranks, by local rank, and for the others, by rank.
template <typename Byte>
std::pair<Layout, Layout> SplitByHost(Team& team, const Blocks<Byte>& blocks) {
  const Topology& hosts = *team.topology();
  const Layout local(team, hosts.local_size());
  const Layout remote(team, team.size());
  for (int rank = 0; rank < team.size(); ++rank) {
    const bool here = hosts.HostOf(rank) == hosts.own();
    remote.Set(rank, here ? std::pair<uint64_t, uint64_t>() : Extent(blocks, rank));
    if (here) local.Set(hosts.LocalRankOf(rank), Extent(blocks, rank));
  }
  return {local, remote};
}

}  // namespace

Routine TwoLevelAllgather(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  if (SmallBlocks(team, task) ||
      (task.output_counts == nullptr &&
       IsLatencyBound(team, Input(task).size() * hosts.largest() * hosts.count()))) {
    co_return co_await SmallAllgather(team, task);
  }
  co_await FinishCheck(team);
  const auto blocks = OutputBlocks(task);
  const Layout remote(team, hosts.count());
  for (int rail = hosts.local_rank(); rail < hosts.largest(); rail += hosts.local_size()) {
    for (int host = 0; host < hosts.count(); ++host) {
      remote.Set(host, Extent(blocks, hosts, host, rail));
    }
    plait_task gather = remote.AsOutputOf(task);
    gather.count = remote.counts[hosts.own()];
    Team across_hosts(team, Rail(team, rail));
    co_await Allgather(across_hosts, gather);
  }

  const Layout local(team, hosts.local_size());
  for (int host = 0; host < hosts.count() && hosts.local_size() > 1; ++host) {
    for (int first = 0; first < hosts.size(host); first += hosts.local_size()) {
      for (int i = 0; i < hosts.local_size(); ++i) {
        local.Set(i, Extent(blocks, hosts, host, first + i));
      }
      if (local.empty()) continue;
      plait_task gather = local.AsOutputOf(LocalStep(task, PLAIT_ALLGATHERV, nullptr, task.output,
                                                     local.counts[hosts.local_rank()]));
      gather.input = OutputBlocks(gather)[hosts.local_rank()].data();
      co_await team.PostLocal(gather);
    }
  }
}

// The reverse of the allgather, on a slice of every block at a time.
Routine TwoLevelReduceScatter(Team& team, const plait_task& task) {
  if (SmallBlocks(team, task)) co_return co_await SmallReduceScatter(team, task);
  co_await FinishCheck(team);
  const Topology& hosts = *team.topology();
  const auto blocks = InputBlocks(task);
  const uint64_t longest = blocks.Longest(team.size()) / task.element_bytes;
  const uint64_t most_partials = PieceCount(hosts.largest(), hosts.smallest()) * hosts.count();
  const uint64_t step = std::clamp<uint64_t>(
      kTwoLevelScratchPieces * team.tuning().piece_bytes / most_partials / task.element_bytes, 1,
      longest);
  const uint64_t step_bytes = step * task.element_bytes;
  const Bytes partials = team.Scratch(most_partials * step_bytes);
  const auto partial = [&](int rail, int host) {
    return Piece(partials, rail / hosts.local_size() * hosts.count() + host, step_bytes).data();
  };
  const Layout local(team, hosts.local_size());
  const Layout remote(team, hosts.count());
  std::pmr::vector<std::span<const int>> rails(team.pool());
  for (int rail = hosts.local_rank(); rail < hosts.largest(); rail += hosts.local_size()) {
    rails.emplace_back(Rail(team, rail));
  }

  for (Slice slice{0, step}; slice.start < longest; slice.start += step) {
    for (int host = 0; host < hosts.count(); ++host) {
      for (int first = 0; first < hosts.size(host); first += hosts.local_size()) {
        for (int i = 0; i < hosts.local_size(); ++i) {
          local.Set(i, Extent(blocks, hosts, host, first + i, slice));
        }
        if (local.empty()) continue;
        co_await team.PostLocal(
            local.AsInputOf(LocalStep(task, PLAIT_REDUCE_SCATTERV, task.input, partial(first, host),
                                      local.counts[hosts.local_rank()])));
      }
    }
    for (int rail = hosts.local_rank(); rail < hosts.largest(); rail += hosts.local_size()) {
      for (int host = 0; host < hosts.count(); ++host) {
        remote.Set(host, {Extent(blocks, hosts, host, rail, slice).first, host * step});
      }
      if (remote.empty()) continue;
      plait_task scatter = remote.AsInputOf(task);
      scatter.input = partial(rail, 0);
      scatter.output = Piece(Output(task), slice.start / step, step_bytes).data();
      scatter.count = remote.counts[hosts.own()];
      Team across_hosts(team, rails[rail / hosts.local_size()]);
      co_await ReduceScatter(across_hosts, scatter);
    }
  }
}

// Blocks that stay on their host go through shm, while the rest go straight to their ranks.
Routine TwoLevelExchange(Team& team, const plait_task& task) {
  const Topology& hosts = *team.topology();
  const KindTraits& kind = kKinds[task.kind];
  if (SmallBlocks(team, task) || (kind.rooted() && hosts.HostOf(task.peer) != hosts.own())) {
    co_return co_await RunFlat(team, task);
  }
  const plait_kind counted_kind = kind.counted() ? task.kind : kind.v_form;
  plait_task local =
      LocalStep(task, counted_kind, task.input, task.output, kind.rooted() ? task.count : 0,
                kind.rooted() ? hosts.LocalRankOf(task.peer) : 0);
  plait_task remote = task;
  remote.count = 0;
  bool any_local = !kind.rooted();
  if (kind.input != Shape::kOne) {
    const auto [local_blocks, remote_blocks] = SplitByHost(team, InputBlocks(task));
    local = local_blocks.AsInputOf(local);
    remote = remote_blocks.AsInputOf(remote);
    any_local |= !local_blocks.empty();
  }
  if (kind.output != Shape::kOne) {
    const auto [local_blocks, remote_blocks] = SplitByHost(team, OutputBlocks(task));
    local = local_blocks.AsOutputOf(local);
    remote = remote_blocks.AsOutputOf(remote);
    any_local |= !local_blocks.empty();
  }
  const Executor::Round overlapped = any_local ? team.PostLocal(local) : Executor::Round();
  co_await RunFlat(team, remote);
  co_await overlapped;
}

}  // namespace plait::core
