// Collectives for ranks on several hosts. Within a host they are shm's own. Between hosts they are
// the flat algorithms, run among one rank of each host: a rail. No byte enters a host twice.
#pragma once

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "core/algorithms/algorithms.h"
#include "core/operation/traits.h"

namespace plait::core {

Routine TwoLevelAllreduce(Team& team, const plait_task& task);
Routine TwoLevelBroadcast(Team& team, const plait_task& task);
Routine TwoLevelReduce(Team& team, const plait_task& task);
Routine TwoLevelAllgather(Team& team, const plait_task& task);
Routine TwoLevelReduceScatter(Team& team, const plait_task& task);
// Gather, scatter and all-to-all, in which a block has one destination.
Routine TwoLevelExchange(Team& team, const plait_task& task);

// A step of the collective `whole` within this host. The average and the scale are left to a later
// step.
inline plait_task LocalStep(const plait_task& whole, plait_kind kind, const void* input,
                            void* output, uint64_t count, int root = 0) {
  const bool keeps_reduction = kKinds[kind].reduces && whole.reduction != PLAIT_AVERAGE;
  return {.kind = kind,
          .input = input,
          .output = output,
          .count = count,
          .type = whole.type,
          .reduction = keeps_reduction ? whole.reduction : PLAIT_SUM,
          .peer = root,
          .scale = 1,
          .element_bytes = whole.element_bytes,
          .fingerprint = whole.fingerprint};
}

inline Executor::Round LocalBroadcast(Team& team, const plait_task& whole, Bytes data,
                                      int root = 0) {
  const Topology& hosts = *team.topology();
  if (hosts.local_size() == 1 || data.empty()) return {};
  return team.PostLocal(LocalStep(whole, PLAIT_BROADCAST,
                                  hosts.local_rank() == root ? data.data() : nullptr, data.data(),
                                  data.size() / whole.element_bytes, root));
}

// The ranks with one local rank. A host with too few ranks supplies a lower one.
inline std::span<int> Rail(Team& team, int local_rank) {
  const Topology& hosts = *team.topology();
  const std::span<int> ranks = team.HostArray<int>(hosts.count());
  for (int host = 0; host < hosts.count(); ++host) {
    ranks[host] = hosts.members(host)[local_rank % hosts.size(host)];
  }
  return ranks;
}

// Runs a flat algorithm on the first rail, if this rank is on it.
inline Routine OnFirstRail(Team& team, Routine (*algorithm)(Team&, const plait_task&),
                           const plait_task& task) {
  if (team.topology()->local_rank() != 0) co_return;
  Team across_hosts(team, Rail(team, 0));
  co_await algorithm(across_hosts, task);
}

// Counts and offsets, in elements, for a "V" task that an algorithm makes.
struct Layout {
  Layout(Team& team, int blocks)
      : counts(team.HostArray<uint64_t>(blocks)), offsets(team.HostArray<uint64_t>(blocks)) {}

  void Set(int block, std::pair<uint64_t, uint64_t> count_and_offset) const {
    std::tie(counts[block], offsets[block]) = count_and_offset;
  }
  bool empty() const {
    return std::ranges::all_of(counts, [](uint64_t count) { return count == 0; });
  }
  plait_task AsInputOf(plait_task task) const {
    task.input_counts = counts.data();
    task.input_offsets = offsets.data();
    return task;
  }
  plait_task AsOutputOf(plait_task task) const {
    task.output_counts = counts.data();
    task.output_offsets = offsets.data();
    return task;
  }

  std::span<uint64_t> counts;
  std::span<uint64_t> offsets;
};

}  // namespace plait::core
