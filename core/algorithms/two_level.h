// Collectives for ranks on several hosts. Within a host they are shm's own. Between hosts they are
// the flat algorithms, run among one rank of each host: a rail. No byte enters a host twice.
#pragma once

#include <utility>

#include "core/algorithms/algorithms.h"
#include "core/operation/traits.h"

namespace plait::core {

Routine TwoLevelAllreduce(Context& context, const plait_task& task);
Routine TwoLevelBroadcast(Context& context, const plait_task& task);
Routine TwoLevelReduce(Context& context, const plait_task& task);
Routine TwoLevelAllgather(Context& context, const plait_task& task);
Routine TwoLevelReduceScatter(Context& context, const plait_task& task);
// Gather, scatter and all-to-all, in which a block has one destination.
Routine TwoLevelDelivery(Context& context, const plait_task& task);

// A step of `served` within this host. The average and the scale are left to a later step.
inline plait_task LocalStep(const plait_task& served, plait_kind kind, const void* input,
                            void* output, uint64_t count, int root = 0) {
  const bool keeps_reduction = kKinds[kind].reduces && served.reduction != PLAIT_AVERAGE;
  return {.kind = kind,
          .input = input,
          .output = output,
          .count = count,
          .type = served.type,
          .reduction = keeps_reduction ? served.reduction : PLAIT_SUM,
          .peer = root,
          .scale = 1,
          .element_bytes = served.element_bytes,
          .fingerprint = served.fingerprint};
}

inline Context::Round LocalBroadcast(Context& context, const plait_task& served, Bytes data,
                                     int root = 0) {
  const Topology& hosts = *context.hosts();
  if (hosts.local_size() == 1 || data.empty()) return {};
  return context.PostLocal(LocalStep(served, PLAIT_BROADCAST,
                                     hosts.local_rank() == root ? data.data() : nullptr,
                                     data.data(), data.size() / served.element_bytes, root));
}

// The ranks with one local rank. On a host that is too small, a lower one stands in.
inline std::span<int> Rail(Context& context, int local_rank) {
  const Topology& hosts = *context.hosts();
  const std::span<int> ranks = context.ScratchOf<int>(hosts.count());
  for (int host = 0; host < hosts.count(); ++host) {
    ranks[host] = hosts.members(host)[local_rank % hosts.size(host)];
  }
  return ranks;
}

// Counts and offsets, in elements, for a "V" task that an algorithm makes.
struct Layout {
  Layout(Context& context, int blocks)
      : counts(context.ScratchOf<uint64_t>(blocks)), offsets(context.ScratchOf<uint64_t>(blocks)) {}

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
