// A backend for simulated accelerators: a memory provider, and tagged sends and receives of its
// memory. Unlike NCCL it is driven by the host. A send or receive waits for an event on its stream,
// then goes through the example plugin, as if a network card read the device's memory.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <list>
#include <span>
#include <string_view>
#include <vector>

#include "testing/devices/hardware.h"
#include "testing/plugins/wrapper.h"

namespace {

using namespace plait::simulated;

plait::testing::Wrapped wrapped;

struct P2pTask : plait_task {
  const plait_task* given;
  Event* ready;
  bool done;
  alignas(16) std::array<char, PLAIT_TASK_SCRATCH_BYTES> space;
};

}  // namespace

struct plait_transport {
  plait_transport* inner;
  std::list<P2pTask> waiting{};
  std::list<P2pTask> running{};
  std::atomic<bool> aborted = false;
};

namespace {

Stream* AsStream(void* stream) { return static_cast<Stream*>(stream); }
Event* AsEvent(void* event) { return static_cast<Event*>(event); }

template <typename Body>
plait_status Do(Body body) {
  body();
  return PLAIT_OK;
}

plait_status Give(void* made, void** memory) {
  *memory = made;
  return made != nullptr ? PLAIT_OK : wrapped.host->fail(PLAIT_ERROR_LIMIT, "out of memory");
}

// It has one kernel, so that both of the core's ways to reduce are used.
plait_status Reduce(plait_type type, plait_reduction reduction, const void* const* inputs,
                    uint32_t input_count, void* output, uint64_t count, uint32_t divisor,
                    double scale, void* stream) {
  if (type != PLAIT_FLOAT32) return PLAIT_ERROR_UNSUPPORTED;
  const auto reach = [&](const void* memory) -> void* {
    if (reinterpret_cast<uintptr_t>(memory) % sizeof(float) != 0) RuleBroken("floats are aligned");
    return Reach(memory, count * sizeof(float), SelectedDevice());
  };
  std::vector<const void*> parts(input_count);
  std::transform(inputs, inputs + input_count, parts.begin(), reach);
  Launch(AsStream(stream), [=, result = reach(output)] {
    wrapped.host->reduce_kernel(type, reduction)(parts.data(), input_count, &result, 1, count,
                                                 divisor, scale);
  });
  return PLAIT_OK;
}

constexpr plait_memory_provider kProvider{
    .struct_size = sizeof(plait_memory_provider),
    .name = "imaginary",
    .device_count = [](int32_t* count) { return Do([&] { *count = DeviceCount(); }); },
    .selected_device = [](int32_t* device) { return Do([&] { *device = SelectedDevice(); }); },
    .select_device = [](int32_t device) { return Do([&] { SelectedDevice() = device; }); },
    .allocate = [](uint64_t bytes, void** memory) { return Give(Allocate(bytes), memory); },
    .release = [](void* memory) { return Do([&] { Release(memory); }); },
    .copy = [](void* to, const void* from, uint64_t bytes,
               void* stream) { return Do([&] { Copy(to, from, bytes, AsStream(stream)); }); },
    .stream_create = [](void** stream) { return Give(CreateStream(), stream); },
    .stream_destroy = [](void* stream) { return Do([&] { DestroyStream(AsStream(stream)); }); },
    .stream_wait =
        [](void* stream, void* event) {
          return Do([&] { StreamWait(AsStream(stream), AsEvent(event)); });
        },
    .event_create = [](void** event) { return Give(CreateEvent(), event); },
    .event_destroy = [](void* event) { return Do([&] { DestroyEvent(AsEvent(event)); }); },
    .event_record =
        [](void* event, void* stream) {
          return Do([&] { Record(AsEvent(event), AsStream(stream)); });
        },
    .event_test = [](void* event) -> plait_status {
      return Passed(AsEvent(event)) ? PLAIT_OK : PLAIT_PENDING;
    },
    .describe =
        [](int32_t /*device*/, plait_sink sink, void* context) {
          constexpr std::string_view kName = "simulated imaginary accelerator";
          return Do([&] { sink(context, kName.data(), kName.size()); });
        },
    .allocate_host = [](uint64_t bytes,
                        void** memory) { return Give(AllocatePinned(bytes), memory); },
    .release_host = [](void* memory) { return Do([&] { Release(memory); }); },
    .reduce = Reduce,
};

void Post(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  for (const plait_task* task : std::span(tasks, count)) {
    P2pTask& p2p = self->waiting.emplace_back(P2pTask{*task, task, CreateEvent()});
    const uint64_t bytes = task->count * task->element_bytes;
    if (task->kind == PLAIT_SEND) p2p.input = Reach(task->input, bytes, task->device);
    if (task->kind == PLAIT_RECV) p2p.output = Reach(task->output, bytes, task->device);
    p2p.scratch = p2p.space.data();
#ifndef IGNORES_STREAMS
    Record(p2p.ready, AsStream(task->stream));
#endif
  }
}

int32_t Progress(plait_transport* self) {
  bool moved = false;
  // In order, since messages with one peer and tag must not pass each other.
  while (!self->waiting.empty() && (self->aborted || Passed(self->waiting.front().ready))) {
    self->running.splice(self->running.end(), self->waiting, self->waiting.begin());
    DestroyEvent(self->running.back().ready);
    const plait_task* const task = &self->running.back();
    wrapped.inner->post(self->inner, &task, 1);
    moved = true;
  }
  moved |= wrapped.inner->progress(self->inner) != 0;
  self->running.remove_if([](const P2pTask& p2p) { return p2p.done; });
  return moved ? 1 : 0;
}

void OnComplete(const plait_task* task, const plait_outcome* outcome) {
  auto* const p2p = const_cast<P2pTask*>(static_cast<const P2pTask*>(task));
  p2p->done = true;
  wrapped.host->complete(p2p->given, outcome);
}

constexpr plait_plugin kPlugin{
    .struct_size = sizeof(plait_plugin),
    .abi_major = PLAIT_ABI_MAJOR,
    .abi_minor = PLAIT_ABI_MINOR,
    .name = "imaginary",
    .version = "simulated",
    .capabilities = PLAIT_CAPABILITY_ON_DEVICE | PLAIT_CAPABILITY_TAGGED,
    .open =
        [](const plait_setup* setup, plait_transport** transport) {
          plait_transport* inner = nullptr;
          const plait_status status = wrapped.inner->open(setup, &inner);
          if (status == PLAIT_OK) *transport = new plait_transport{inner};
          return status;
        },
    .close =
        [](plait_transport* self) {
          wrapped.inner->close(self->inner);
          delete self;
        },
    .post = Post,
    .progress = Progress,
    .abort =
        [](plait_transport* self) {
          wrapped.inner->abort(self->inner);
          self->aborted = true;
        },
    .extension = [](const char* name) -> const void* {
      return std::strcmp(name, PLAIT_MEMORY_PROVIDER_EXTENSION) == 0 ? &kProvider : nullptr;
    },
};

}  // namespace

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  wrapped = plait::testing::WrapExample(host, OnComplete);
  return &kPlugin;
}
