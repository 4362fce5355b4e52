// Predicts which calls NCCL will launch without waiting for another rank.
//
// NCCL connects a peer, or an algorithm, at its first use, and waits on the host until the other
// ranks make that call too. It chooses algorithms by kind, type, reduction and size, and does not
// say which. So a call counts as known if it lies between two earlier ones of about its size.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "plugins/boundary/host.h"
#include "plugins/nccl/calls.h"

namespace plait::nccl {

class KnownCalls {
 public:
  explicit KnownCalls(int ranks) : ranks_(ranks), connected_(2 * static_cast<size_t>(ranks)) {}

  bool any_message() const { return any_message_; }

  bool Has(Tasks tasks) const {
    if (IsMessage(*tasks[0])) {
      return std::ranges::all_of(tasks, [&](auto* task) { return connected_[LinkOf(*task)]; });
    }
    const auto [key, bytes] = SignatureOf(tasks);
    const auto found = sizes_.find(key);
    return found != sizes_.end() && found->second.least <= bytes && bytes <= found->second.most;
  }

  void Add(Tasks tasks) {
    if (IsMessage(*tasks[0])) {
      any_message_ = true;
      for (const plait_task* task : tasks) connected_[LinkOf(*task)] = true;
      return;
    }
    if (sizes_.size() == kMaxSignatures) sizes_.clear();
    const auto [key, bytes] = SignatureOf(tasks);
    Sizes& sizes = sizes_.try_emplace(key, Sizes{bytes, bytes}).first->second;
    sizes = {std::min(sizes.least, bytes), std::max(sizes.most, bytes)};
  }

 private:
  // Only ever new mixes of coalesced calls reach this.
  static constexpr size_t kMaxSignatures = 1 << 16;

  struct Sizes {
    uint64_t least;
    uint64_t most;
  };

  static size_t LinkOf(const plait_task& task) {
    return 2 * static_cast<size_t>(task.peer) + (task.kind == PLAIT_SEND ? 1 : 0);
  }

  std::pair<uint64_t, uint64_t> SignatureOf(Tasks tasks) const {
    uint64_t key = 0;
    uint64_t total = 0;
    for (const plait_task* task : tasks) {
      uint64_t bytes = plugin::BytesOf(*task);
      for (int rank = 0; task->input_counts != nullptr && rank < ranks_; ++rank) {
        bytes += task->input_counts[rank] * task->element_bytes;
      }
      total += bytes;
      const int scaled = task->scale != 1 ? 1 : 0;
      for (const int part : {task->kind, task->type, task->reduction, task->peer, scaled,
                             static_cast<int>(std::bit_width(bytes))}) {
        key = (key + part + 1) * 0x9e3779b97f4a7c15;
      }
    }
    return {key, total};
  }

  int ranks_;
  std::vector<bool> connected_;  // By peer and direction.
  bool any_message_ = false;
  std::unordered_map<uint64_t, Sizes> sizes_;
};

}  // namespace plait::nccl
