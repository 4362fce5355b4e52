#include "core/registry/host.h"

#include "core/abi/sized.h"
#include "core/kernels/kernels.h"
#include "core/memory/heap.h"
#include "core/operation/task.h"
#include "core/os/process.h"
#include "core/threads/cpu_share.h"
#include "core/threads/parallel.h"
#include "core/transport/shm_extension.h"

namespace plait::core {
namespace {

plait_status Report(plait_status status, const char* message) {
  return SetError(status, OrEmpty(message));
}

void Log(plait_log_level level, const char* message) {
  Guard([&] { (level == PLAIT_LOG_WARNING ? Warn : Debug)(OrEmpty(message)); });
}

plait_outcome ReadOutcome(const plait_outcome* given) {
  plait_outcome outcome{};
  if (Guard([&] { outcome = ReadSized(given, "plait_outcome", UnknownFields::kIgnore); }) !=
      PLAIT_OK) {
    outcome = {.status = PLAIT_ERROR_SYSTEM, .message = LastError().c_str()};
  }
  if (outcome.status != PLAIT_OK) outcome.status = KnownFailure(outcome.status);
  return outcome;
}

[[gnu::cold, gnu::noinline]] void CompleteSlowPath(Task& task, const plait_outcome* given) {
  task.Complete(ReadOutcome(given));
}

[[gnu::noinline]] void CompleteWholeReceive(Task& receive) {
  const plait_task& view = receive.view;
  receive.Complete({.peer = view.peer, .bytes = view.count * view.element_bytes});
}

void Complete(const plait_task* view, const plait_outcome* outcome) {
  Task& task = Task::Of(view);
  static constexpr plait_outcome kSuccess{};
  if (outcome == nullptr) {
    view->kind == PLAIT_RECV ? CompleteWholeReceive(task) : task.Complete(kSuccess);
  } else if (outcome->struct_size == sizeof(plait_outcome) && outcome->status == PLAIT_OK) {
    task.Complete(*outcome);
  } else {
    CompleteSlowPath(task, outcome);
  }
}

void Enqueued(const plait_task* view) {
  Task& task = Task::Of(view);
  task.owner->OnEnqueued(task);
}

void Failing(const plait_task* view, const plait_outcome* given) {
  Task& task = Task::Of(view);
  plait_outcome outcome = ReadOutcome(given);
  outcome.status = KnownFailure(outcome.status);
  task.owner->OnFailing(task, outcome);
}

constexpr ShmHost kShmHost{
    .wide_kernel = FindWideKernel,
    .note_share = [](int ranks, double processors,
                     bool contested) { CpuShare::Get().Note(ranks, processors, contested); },
    .threads = UsableThreads,
    .run = RunInParallel,
};

const void* Extension(const char* name) {
  if (OrEmpty(name) == ShmHost::kName) return &kShmHost;
  return OrEmpty(name) == PLAIT_SHARED_HEAP_EXTENSION ? &kSharedHeap : nullptr;
}

}  // namespace

const plait_host kHost = {
    .struct_size = sizeof(plait_host),
    .abi_major = PLAIT_ABI_MAJOR,
    .abi_minor = PLAIT_ABI_MINOR,
    .log = Log,
    .fail = Report,
    .complete = Complete,
    .enqueued = Enqueued,
    .reduce_kernel = FindKernel,
    .extension = Extension,
    .failing = Failing,
};

}  // namespace plait::core
