// Matches a rank's sends to itself with its receives from itself. No plugin ever sees those.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <new>
#include <span>
#include <tuple>

#include "core/operation/blocks.h"
#include "core/operation/task.h"

namespace plait::core {

class Loopback final : public Transport {
 public:
  void Post(std::span<const plait_task* const> tasks) override {
    for (const plait_task* task : tasks) Match(*task);
  }
  // The task must be unmatched.
  void Cancel(const plait_task& task) {
    unmatched_.erase(*static_cast<Unmatched::iterator*>(task.scratch));
    Task::Of(&task).Complete({.status = PLAIT_ERROR_ABORTED, .peer = -1, .message = "cancelled"});
  }

 private:
  // By kind, channel and tag, and then oldest first.
  using Unmatched = std::multimap<std::tuple<plait_kind, uint32_t, uint32_t>, const plait_task*>;

  void Match(const plait_task& task) {
    const bool sends = task.kind == PLAIT_SEND;
    const Unmatched::key_type wanted(sends ? PLAIT_RECV : PLAIT_SEND, task.channel, task.tag);
    const auto oldest = unmatched_.lower_bound(wanted);
    if (oldest == unmatched_.end() || oldest->first != wanted) {
      try {
        // The task's scratch space keeps its place, for Cancel.
        new (task.scratch) Unmatched::iterator(
            unmatched_.emplace(Unmatched::key_type(task.kind, task.channel, task.tag), &task));
      } catch (const std::bad_alloc&) {
        Task::Of(&task).FailForMemory();
      }
      return;
    }
    const plait_task& other = *oldest->second;
    unmatched_.erase(oldest);
    const ConstBytes data = Input(sends ? task : other);
    const Bytes room = Output(sends ? other : task);
    if (!data.empty() && !room.empty()) {
      std::memmove(room.data(), data.data(), std::min(data.size(), room.size()));
    }
    const plait_outcome outcome{.peer = task.peer, .bytes = data.size()};
    Task::Of(&other).Complete(outcome);
    Task::Of(&task).Complete(outcome);
  }

  Unmatched unmatched_;
};

}  // namespace plait::core
