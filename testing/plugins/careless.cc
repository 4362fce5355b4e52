// The example with one breach of plugin.h, chosen by FAULT in the environment. The core hides most
// of them, so they test the suite's checks of the plugin's table.
#include <sys/eventfd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <span>
#include <string_view>
#include <vector>

#include "testing/plugins/wrapper.h"

namespace {

plait::testing::Wrapped wrapped;
plait_plugin plugin;
std::string_view fault;
int rank = 0;

// A task of the wrapper's own, which the host never sees.
struct OwnTask : plait_task {
  explicit OwnTask(const plait_task& model) : plait_task(model) { scratch = space.data(); }

  alignas(16) std::array<char, PLAIT_TASK_SCRATCH_BYTES> space{};
  std::vector<char> data;
  const plait_task* stands_for = nullptr;
  bool done = false;
};

std::list<OwnTask> own_tasks;
std::vector<const plait_task*> unsent;

void Complete(const plait_task* task, const plait_outcome* given) {
  for (OwnTask& own : own_tasks) {
    if (&own != task) continue;
    own.done = true;
    if (own.stands_for != nullptr) wrapped.host->complete(own.stands_for, given);
    return;
  }
  plait_outcome outcome{sizeof(plait_outcome), PLAIT_OK, task->peer, 0, task->count};
  if (given != nullptr) outcome = *given;
  auto* const scratch = static_cast<char*>(task->scratch);
  auto* const output = static_cast<char*>(task->output);
  if (fault == "overruns_scratch") scratch[PLAIT_TASK_SCRATCH_BYTES] = 0;
  if (fault == "truncation_is_an_error" && outcome.bytes > task->count) {
    outcome.status = PLAIT_ERROR_TRUNCATED;
  }
  if (fault == "one_status" && outcome.status != PLAIT_OK) outcome.status = PLAIT_ERROR_SYSTEM;
  wrapped.host->complete(task, &outcome);
  if (fault == "completes_twice") wrapped.host->complete(task, &outcome);
  if (fault == "clears_scratch_late") scratch[0] = 0;
  if (fault == "writes_late" && output != nullptr) output[0] = 0;
}

void PostWithThreeBitsOfChannel(plait_transport* self, const plait_task* const* tasks,
                                uint64_t count) {
  for (const plait_task* task : std::span(tasks, count)) {
    OwnTask& own = own_tasks.emplace_back(*task);
    own.channel %= 8;
    own.stands_for = task;
    const plait_task* const view = &own;
    wrapped.inner->post(self, &view, 1);
  }
}

// Completes a send at once, and leaves its copy for the next progress.
void PostLazily(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  for (const plait_task* task : std::span(tasks, count)) {
    if (task->kind == PLAIT_RECV) {
      wrapped.inner->post(self, &task, 1);
      continue;
    }
    OwnTask& own = own_tasks.emplace_back(*task);
    own.data.assign(static_cast<const char*>(task->input),
                    static_cast<const char*>(task->input) + task->count);
    own.input = own.data.data();
    unsent.push_back(&own);
    wrapped.host->complete(task, nullptr);
  }
}

int32_t ProgressLazily(plait_transport* self) {
  wrapped.inner->post(self, unsent.data(), unsent.size());
  unsent.clear();
  return wrapped.inner->progress(self);
}

void CloseAfterThePeer(plait_transport* self) {
  const OwnTask& farewell = own_tasks.emplace_back(
      plait_task{.struct_size = sizeof(plait_task), .kind = PLAIT_RECV, .peer = 1 - rank});
  const plait_task* const view = &farewell;
  wrapped.inner->post(self, &view, 1);
  while (!farewell.done) wrapped.inner->progress(self);
  wrapped.inner->close(self);
}

plait_status Open(const plait_setup* setup, plait_transport** transport) {
  rank = setup->rank;
  const plait_status status = wrapped.inner->open(setup, transport);
  if (status == PLAIT_OK || fault != "hides_check" || setup->check(setup) == PLAIT_OK)
    return status;
  return wrapped.host->fail(PLAIT_ERROR_UNAVAILABLE, "no connection");
}

void ChooseFunctions() {
  if (fault == "any_extension") {
    plugin.extension = [](const char* name) -> const void* {
      return std::string_view(name).starts_with("plait.") ? nullptr : &plugin;
    };
  } else if (fault == "supports_by_alignment") {
    plugin.supports = [](plait_transport* /*self*/, const plait_task* task) -> int32_t {
      return task->kind == PLAIT_ALLTOALL && reinterpret_cast<uintptr_t>(task->input) % 16 == 0;
    };
  } else if (fault == "completes_in_arm") {
    plugin.arm = [](plait_transport* self) {
      return wrapped.inner->progress(self) != 0 ? -1 : wrapped.inner->arm(self);
    };
  } else if (fault == "progress_says_nothing") {
    plugin.progress = [](plait_transport* self) { return wrapped.inner->progress(self), 0; };
  } else if (fault == "never_wakes") {
    plugin.arm = [](plait_transport* /*self*/) { return eventfd(0, EFD_CLOEXEC); };
  } else if (fault == "short_channels") {
    plugin.post = PostWithThreeBitsOfChannel;
  } else if (fault == "lazy_sends") {
    plugin.post = PostLazily;
    plugin.needs = 0;
    plugin.progress = ProgressLazily;
  } else if (fault == "close_waits") {
    plugin.close = CloseAfterThePeer;
  } else if (fault == "cancel_aborts") {
    plugin.cancel = [](plait_transport* self, const plait_task* /*task*/) {
      wrapped.inner->abort(self);
      wrapped.inner->progress(self);
    };
  } else if (fault == "fail_peer_aborts") {
    plugin.fail_peer = [](plait_transport* self, int32_t /*peer*/) { wrapped.inner->abort(self); };
  }
}

}  // namespace

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  fault = std::getenv("FAULT") != nullptr ? std::getenv("FAULT") : "";
  wrapped = plait::testing::WrapExample(host, Complete);
  plugin = *wrapped.inner;
  plugin.name = "careless";
  plugin.open = Open;
  ChooseFunctions();
  return &plugin;
}
