#include "core/transport/loopback.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "core/operation/blocks.h"

namespace plait::core {

void Loopback::Post(std::span<const plait_task* const> tasks) {
  for (const plait_task* task : tasks) Match(*task);
}

void Loopback::Match(const plait_task& task) {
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

void Loopback::Cancel(const plait_task& task) {
  unmatched_.erase(*static_cast<Unmatched::iterator*>(task.scratch));
  Task::Of(&task).Complete({.status = PLAIT_ERROR_ABORTED, .peer = -1, .message = "cancelled"});
}

}  // namespace plait::core
