// For unit tests: a plugin that keeps what it is posted until the test completes it.
#pragma once

#include <vector>

#include "core/operation/task.h"
#include "core/transport/open_transport.h"

namespace plait::core {

struct TestPlugin {
  using Batch = std::vector<const plait_task*>;

  static TestPlugin& Of(plait_transport* self) { return *reinterpret_cast<TestPlugin*>(self); }

  OpenTransport Open() {
    return OpenTransport::Of(table, reinterpret_cast<plait_transport*>(this));
  }
  // As a peer would that made the same call.
  static void Succeed(const plait_task* task) {
    Task::Of(task).Complete({.peer = task->peer, .bytes = task->count * task->element_bytes});
  }

  std::vector<Batch> batches;
  bool native = true;  // Whether it runs collectives.
  int times_asked = 0;
  bool aborted = false;
  plait_plugin table{
      .struct_size = sizeof(plait_plugin),
      .abi_major = PLAIT_ABI_MAJOR,
      .abi_minor = PLAIT_ABI_MINOR,
      .name = "test",
      .open = [](const plait_setup*, plait_transport**) -> plait_status { return PLAIT_OK; },
      .close = [](plait_transport*) {},
      .post = [](plait_transport* self, const plait_task* const* tasks,
                 uint64_t count) { Of(self).batches.emplace_back(tasks, tasks + count); },
      .progress = [](plait_transport*) -> int32_t { return 0; },
      .abort = [](plait_transport* self) { Of(self).aborted = true; },
      .supports = [](plait_transport* self, const plait_task*) -> int32_t {
        ++Of(self).times_asked;
        return Of(self).native ? 1 : 0;
      }};
};

}  // namespace plait::core
