#include "plugins/gloo/collectives.h"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>

#include <array>
#include <utility>

#include "plugins/boundary/host.h"
#include "plugins/boundary/threads.h"
#include "plugins/gloo/system_limits.h"

namespace plait::gloo_plugin {
namespace {

using namespace plait::plugin;
using SharedContext = std::shared_ptr<gloo::Context>;

// Halving and doubling takes fewer steps than the ring, but has no pipeline.
constexpr uint64_t kMaxHalvingDoublingBytes = 1 << 20;
// The ring has two segments under way, and they should stay in the cache.
constexpr uint64_t kSegmentBytes = 512 << 10;

bool IsScaled(const plait_task& task) { return task.reduction == PLAIT_AVERAGE || task.scale != 1; }

// Gloo needs only the width of an element, since the arithmetic is Plait's.
template <typename Element>
void Allreduce(const SharedContext& context, const plait_task& task) {
  const plait_reduce_kernel kernel = host->reduce_kernel(task.type, task.reduction);
  gloo::AllreduceOptions options(context);
  if (task.input != task.output) {
    options.setInput(static_cast<Element*>(const_cast<void*>(task.input)), task.count);
  }
  options.setOutput(static_cast<Element*>(task.output), task.count);
  options.setReduceFunction([kernel](void* to, const void* a, const void* b, size_t count) {
    kernel(std::array{a, b}.data(), 2, &to, 1, count, 1, 1);
  });
  options.setMaxSegmentSize(kSegmentBytes);
  if (BytesOf(task) <= kMaxHalvingDoublingBytes) {
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::BCUBE);
  }
  gloo::allreduce(options);
  if (!IsScaled(task)) return;
  kernel(&task.output, 1, &task.output, 1, task.count,
         task.reduction == PLAIT_AVERAGE ? context->size : 1, task.scale);
}

void Broadcast(const SharedContext& context, const plait_task& task) {
  gloo::BroadcastOptions options(context);
  if (task.peer == context->rank && task.input != task.output) {
    options.setInput(static_cast<char*>(const_cast<void*>(task.input)), BytesOf(task));
  }
  options.setOutput(static_cast<char*>(task.output), BytesOf(task));
  options.setRoot(task.peer);
  gloo::broadcast(options);
}

void Allgather(const SharedContext& context, const plait_task& task) {
  gloo::AllgatherOptions options(context);
  auto* const output = static_cast<char*>(task.output);
  if (task.input != output + context->rank * BytesOf(task)) {
    options.setInput(static_cast<char*>(const_cast<void*>(task.input)), BytesOf(task));
  }
  options.setOutput(output, context->size * BytesOf(task));
  gloo::allgather(options);
}

void Run(const SharedContext& context, const plait_task& task) {
  if (task.kind == PLAIT_BROADCAST) return Broadcast(context, task);
  if (task.kind == PLAIT_ALLGATHER) return Allgather(context, task);
  switch (task.element_bytes) {
    case 1:
      return Allreduce<uint8_t>(context, task);
    case 2:
      return Allreduce<uint16_t>(context, task);
    case 4:
      return Allreduce<uint32_t>(context, task);
    default:
      return Allreduce<uint64_t>(context, task);
  }
}

}  // namespace

bool Collectives::CanRun(const plait_task& task) {
  if (task.kind != PLAIT_ALLREDUCE) {
    return task.kind == PLAIT_BROADCAST || task.kind == PLAIT_ALLGATHER;
  }
  // A narrow float's sum would be rounded, and might overflow, before it was divided.
  const bool narrow_integer = task.type == PLAIT_INT8 || task.type == PLAIT_UINT8 ||
                              task.type == PLAIT_INT16 || task.type == PLAIT_UINT16;
  return !IsScaled(task) || task.element_bytes > 2 || narrow_integer;
}

void Collectives::Start(const plait_task& task) {
  try {
    if (!thread_.joinable()) thread_ = plugin::StartThread("plait-gloo-work", [this] { Serve(); });
  } catch (const std::exception& error) {
    const Error why = Explain("run Gloo's collective", error, PLAIT_ERROR_LIMIT);
    return CompleteWithFailure(task, why.status(), -1, why.what());
  }
  task_ = &task;
  work_ready_.release();
}

void Collectives::Serve() {
  for (work_ready_.acquire(); !stopping_; work_ready_.acquire()) {
    try {
      Run(context_, *task_);
    } catch (const Interruption& interruption) {
      interruption_ = interruption;
    } catch (const std::exception& error) {
      interruption_ = {-1, error.what()};
    }
    finished_ = true;
    notifier_.Notify();
  }
}

const Interruption* Collectives::Progress() {
  if (!finished_.exchange(false)) return nullptr;
  if (interruption_) return &*interruption_;
  host->complete(std::exchange(task_, nullptr), nullptr);
  return nullptr;
}

void Collectives::Stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  context_->Abort();
  work_ready_.release();
  thread_.join();
}

void Collectives::Fail(plait_status status, int peer, const char* why) {
  if (running()) CompleteWithFailure(*std::exchange(task_, nullptr), status, peer, why);
}

}  // namespace plait::gloo_plugin
