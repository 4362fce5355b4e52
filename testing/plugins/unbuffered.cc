// A backend that never buffers a send: its data leaves only once the receiver has said that the
// receive is posted. Anything that counts on buffering hangs on it.
//
// Built with PLAIT_ORDERED it is also as strict as an NCCL-like library. It has no tags, runs one
// batch at a time, refuses unequal lengths, and offers nothing to sleep on.
#include <array>
#include <cstddef>
#include <deque>
#include <list>
#include <vector>

#include "testing/plugins/wrapper.h"

namespace {

constexpr bool kOrdered = PLAIT_ORDERED != 0;
constexpr uint32_t kReadyChannels = 128;

plait::testing::Wrapped wrapped;

struct P2pTask;

// One of the example's tasks.
struct Part : plait_task {
  P2pTask* p2p;
  alignas(16) std::array<char, PLAIT_TASK_SCRATCH_BYTES> space;
};

struct P2pTask {
  plait_transport* owner;
  const plait_task* task;
  Part ready{};
  Part data{};
  int parts_left = 2;
  plait_outcome outcome{sizeof(plait_outcome)};
};

}  // namespace

struct plait_transport {
  plait_transport* inner;
  std::list<P2pTask> running{};
  std::deque<std::vector<const plait_task*>> batches{};
  std::vector<const plait_task*> cleared{};  // Sends whose receive is now posted.
};

namespace {

void OnPartComplete(const plait_task* task, const plait_outcome* outcome) {
  P2pTask& p2p = *static_cast<const Part*>(task)->p2p;
  --p2p.parts_left;
  if (task == &p2p.data) {
    p2p.outcome = *outcome;
  } else if (p2p.task->kind == PLAIT_SEND) {
    // If the peer is lost, the send will find that out for itself.
    p2p.owner->cleared.push_back(&p2p.data);
  }
}

void Start(plait_transport* self, const plait_task* task) {
  P2pTask& p2p = self->running.emplace_back(P2pTask{self, task});
  for (Part* part : {&p2p.ready, &p2p.data}) {
    static_cast<plait_task&>(*part) = *task;
    part->p2p = &p2p;
    part->scratch = part->space.data();
    if (kOrdered) part->channel = part->tag = 0;
  }
  p2p.ready.kind = task->kind == PLAIT_SEND ? PLAIT_RECV : PLAIT_SEND;
  p2p.ready.count = 0;
  p2p.ready.channel += kReadyChannels;
  const std::array<const plait_task*, 2> parts{&p2p.ready, &p2p.data};
  wrapped.inner->post(self->inner, parts.data(), task->kind == PLAIT_SEND ? 1 : 2);
}

int32_t Progress(plait_transport* self) {
  bool moved = wrapped.inner->progress(self->inner) != 0;
  for (; !self->batches.empty() && (!kOrdered || self->running.empty());
       self->batches.pop_front()) {
    for (const plait_task* task : self->batches.front()) Start(self, task);
    moved = true;
  }
  const std::vector<const plait_task*> cleared = std::move(self->cleared);
  self->cleared.clear();
  wrapped.inner->post(self->inner, cleared.data(), cleared.size());
  const std::size_t finished = self->running.remove_if([](P2pTask& p2p) {
    if (p2p.parts_left != 0) return false;
    const plait_task* task = p2p.task;
    plait_outcome& outcome = p2p.outcome;
    if (kOrdered && outcome.status == PLAIT_OK &&
        outcome.bytes != task->count * task->element_bytes) {
      outcome.status = PLAIT_ERROR_MISMATCH;
      outcome.message = "a send and its receive differ in length";
    }
    wrapped.host->complete(task, &outcome);
    return true;
  });
  return moved || !cleared.empty() || finished != 0 ? 1 : 0;
}

plait_status Open(const plait_setup* setup, plait_transport** transport) {
  plait_transport* inner = nullptr;
  const plait_status status = wrapped.inner->open(setup, &inner);
  if (status == PLAIT_OK) *transport = new plait_transport{inner};
  return status;
}

int32_t Arm(plait_transport* self) {
  return self->batches.empty() ? wrapped.inner->arm(self->inner) : -1;
}

constexpr plait_plugin kPlugin{
    .struct_size = sizeof(plait_plugin),
    .abi_major = PLAIT_ABI_MAJOR,
    .abi_minor = PLAIT_ABI_MINOR,
    .name = kOrdered ? "ordered" : "unbuffered",
    .version = "test",
    .capabilities = kOrdered ? 0 : PLAIT_CAPABILITY_TAGGED,
    .open = Open,
    .close =
        [](plait_transport* self) {
          wrapped.inner->close(self->inner);
          delete self;
        },
    .post = [](plait_transport* self, const plait_task* const* tasks,
               uint64_t count) { self->batches.emplace_back(tasks, tasks + count); },
    .progress = Progress,
    .abort = [](plait_transport* self) { wrapped.inner->abort(self->inner); },
    .arm = kOrdered ? nullptr : Arm,
};

}  // namespace

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  wrapped = plait::testing::WrapExample(host, OnPartComplete);
  return &kPlugin;
}
