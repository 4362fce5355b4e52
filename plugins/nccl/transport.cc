#include "plugins/nccl/transport.h"

#include <algorithm>
#include <utility>

#include "plugins/boundary/host.h"

namespace plait::nccl {
namespace {

using namespace plait::plugin;

// CUDA's and NCCL's queues hold about 1,000 launches, and a call blocks when one of them is full.
constexpr size_t kMaxQuickLaunches = 256;

bool IsReady(const std::future<void>& call) {
  return call.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

Transport::~Transport() {
  const RelaxedCaptureMode relaxed;
  communicator_->Close(has_graphs_);
  for (CUevent event : spare_events_) lib.cuEventDestroy(event);
}

template <typename Step>
bool Transport::Attempt(Step step) {
  const RelaxedCaptureMode relaxed;
  if (failure_) return Drain();
  try {
    return step();
  } catch (const std::exception& error) {
    failure_.emplace(StatusOf(error), ReasonOf(error));
  }
  ReportFailure();
  Drain();
  return true;
}

void Transport::Post(Tasks tasks) {
  for (const plait_task* task : tasks) waiting_.push_back({task, task == tasks.back()});
  Attempt([&] { return CallWaiting(); });
}

bool Transport::Progress() {
  return Attempt([&] {
    const bool completed = CompleteFinished();
    communicator_->CheckHealthy();
    return CallWaiting() || completed;
  });
}

bool Transport::CallWaiting() {
  bool moved = false;
  if (call_.valid()) {
    if (!IsReady(call_)) return false;
    call_.get();
    known_.Add(called_);
    OnCalled();
    moved = true;
  }
  for (; !waiting_.empty(); moved = true) {
    if (communicator_->aborted()) throw Error(PLAIT_ERROR_ABORTED, "aborted");
    for (bool ended = false; !ended; waiting_.pop_front()) {
      called_.push_back(waiting_.front().task);
      ended = waiting_.front().ends_batch;
    }
    has_graphs_ |= std::ranges::any_of(called_, &plait_task::capture);
    if (!IsQuick()) {
      const bool connects = ranks().count == 2 && IsMessage(*called_[0]) && !known_.any_message();
      call_ = communicator_->OnNewThread([tasks = called_, connects](Communicator& communicator) {
        if (connects) ConnectBothWays(communicator, StreamOf(tasks[0]->stream));
        Call(tasks, communicator);
      });
      return true;
    }
    Call(called_, *communicator_);
    OnCalled();
  }
  return moved;
}

// In a capture, NCCL may choose other algorithms, and registers buffers with the peers.
bool Transport::IsQuick() {
  if (called_[0]->capture != 0 || !known_.Has(called_)) return false;
  if (launched_.size() >= kMaxQuickLaunches) CompleteFinished();
  return launched_.size() < kMaxQuickLaunches;
}

// If it throws, `called_` has the tasks that it has not dealt with.
void Transport::OnCalled() {
  while (!called_.empty()) {
    const plait_task& first = *called_.front();
    const auto end = std::ranges::find_if(
        called_, [&](const plait_task* task) { return task->stream != first.stream; });
    if (first.capture != 0) {
      std::for_each(called_.begin(), end, [&](const plait_task* task) { Complete(*task); });
    } else {
      if (spare_events_.empty()) {
        CUevent made = nullptr;
        Check(lib.cuEventCreate(&made, CU_EVENT_DISABLE_TIMING), "make an event");
        spare_events_.push_back(made);
      }
      Check(lib.cuEventRecord(spare_events_.back(), StreamOf(first.stream)), "record an event");
      std::for_each(called_.begin(), end, [&](const plait_task* task) {
        launched_.push_back({task, nullptr});
        if (!failure_) host->enqueued(task);
      });
      launched_.back().event = spare_events_.back();
      spare_events_.pop_back();
    }
    called_.erase(called_.begin(), end);
  }
}

bool Transport::CompleteFinished() {
  const size_t before = launched_.size();
  // A query costs about a microsecond, so after each success the next one covers twice as much.
  for (std::ptrdiff_t stride = 1; !launched_.empty();) {
    auto last = launched_.begin();
    while (last->event == nullptr ||
           (last - launched_.begin() + 1 < stride && last + 1 != launched_.end() &&
            last[1].task->stream == last->task->stream)) {
      ++last;
    }
    const CUresult state = lib.cuEventQuery(last->event);
    if (state == CUDA_ERROR_NOT_READY && stride == 1) break;
    stride =
        state == CUDA_ERROR_NOT_READY ? 1 : std::min<std::ptrdiff_t>(2 * stride, kMaxQuickLaunches);
    if (state == CUDA_ERROR_NOT_READY) continue;
    if (!failure_) {
      Check(state, "finish a stream's work");
      // A kernel also ends when NCCL gives up.
      communicator_->CheckHealthy();
    }
    for (auto count = last - launched_.begin() + 1; count > 0; --count, launched_.pop_front()) {
      if (launched_.front().event != nullptr) spare_events_.push_back(launched_.front().event);
      Complete(*launched_.front().task);
    }
  }
  return launched_.size() != before;
}

void Transport::Complete(const plait_task& task) const {
  failure_ ? CompleteWithFailure(task, failure_->status(), -1, failure_->what())
           : host->complete(&task, nullptr);
}

// The core aborts the communicator, once it has told the application.
void Transport::ReportFailure() const {
  const plait_task* const oldest = !launched_.empty()  ? launched_.front().task
                                   : !called_.empty()  ? called_.front()
                                   : !waiting_.empty() ? waiting_.front().task
                                                       : nullptr;
  if (oldest == nullptr || communicator_->aborted()) return;
  const plait_outcome outcome{.struct_size = sizeof(plait_outcome),
                              .status = failure_->status(),
                              .peer = -1,
                              .message = failure_->what()};
  host->failing(oldest, &outcome);
}

// A kernel has its buffers until its stream has passed it. A call that failed may have launched
// one.
bool Transport::Drain() {
  if (communicator_->aborted()) communicator_->Abort();  // In case it had no thread.
  bool moved = !waiting_.empty();
  for (; !waiting_.empty(); waiting_.pop_front()) Complete(*waiting_.front().task);
  if (!called_.empty() && (!call_.valid() || IsReady(call_))) {
    call_ = {};
    moved = true;
    // If no event can be recorded, the stream is broken, and runs nothing.
    Guard([&] { OnCalled(); });
    for (const plait_task* task : std::exchange(called_, {})) Complete(*task);
  }
  return CompleteFinished() || moved;
}

}  // namespace plait::nccl
