// One group's tasks. Each is called (given to NCCL), then launched (on its stream, with an event
// behind it), and is complete once that event has passed.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "plait/error.hpp"
#include "plugins/boundary/host.h"
#include "plugins/nccl/calls.h"
#include "plugins/nccl/communicator.h"

namespace plait::nccl {

using namespace plait::plugin;

class Transport {
 public:
  explicit Transport(const plait_setup& setup) : ranks_(setup.size), communicator_(setup) {}

  ~Transport() {
    if (aborted_) Guard([&] { communicator_.BeginAbort(); });
    for (CUevent event : spare_events_) lib.cuEventDestroy(event);
  }

  int ranks() const { return ranks_; }

  void Post(std::span<const plait_task* const> tasks) {
    if (aborted_ && !failure_) Fail(Error(PLAIT_ERROR_ABORTED, "aborted"));
    if (failure_) {
      for (const plait_task* task : tasks) Complete(*task);
      return;
    }
    called_.insert(called_.end(), tasks.begin(), tasks.end());
    try {
      reduction_ = Call(tasks, communicator_.get(), ranks_);
    } catch (const Error& error) {
      Fail(error);
    }
  }

  bool Progress() {
    const RelaxedCaptureMode relaxed;
    if (failure_) return Drain();
    try {
      bool moved = CompleteFinished();
      if (aborted_) throw Error(PLAIT_ERROR_ABORTED, "aborted");
      if (communicator_.IsReady() && !called_.empty()) {
        if (reduction_) lib.ncclRedOpDestroy(*std::exchange(reduction_, {}), communicator_.get());
        RecordEvents();
        moved = true;
      }
      return moved;
    } catch (const Error& error) {
      Fail(error);
      return true;
    }
  }

  void Abort() { aborted_ = true; }

 private:
  struct Launch {
    const plait_task* task;
    CUevent event;  // Null if the next launch has the same stream, and its event covers both.
  };

  void RecordEvents() {
    while (!called_.empty()) {
      void* const stream = called_.front()->stream;
      if (spare_events_.empty()) {
        CUevent made = nullptr;
        Check(lib.cuEventCreate(&made, CU_EVENT_DISABLE_TIMING), "make an event");
        spare_events_.push_back(made);
      }
      Check(lib.cuEventRecord(spare_events_.back(), StreamOf(stream)), "record an event");
      for (; !called_.empty() && called_.front()->stream == stream; called_.pop_front()) {
        launched_.push_back({called_.front(), nullptr});
        if (!failure_) host->enqueued(called_.front());
      }
      launched_.back().event = spare_events_.back();
      spare_events_.pop_back();
    }
  }

  bool CompleteFinished() {
    const size_t before = launched_.size();
    while (!launched_.empty()) {
      const auto last =
          std::ranges::find_if(launched_, [](Launch each) { return each.event != nullptr; });
      const CUresult state = lib.cuEventQuery(last->event);
      if (state == CUDA_ERROR_NOT_READY) break;
      if (!failure_) {
        Check(state, "finish a stream's work");
        // A kernel also ends when NCCL gives up.
        communicator_.IsReady();
      }
      spare_events_.push_back(last->event);
      for (auto count = last - launched_.begin() + 1; count > 0; --count, launched_.pop_front()) {
        Complete(*launched_.front().task);
      }
    }
    return launched_.size() != before;
  }

  void Complete(const plait_task& task) const {
    failure_ ? CompleteWithFailure(task, failure_->status(), -1, failure_->what())
             : host->complete(&task, nullptr);
  }

  void Fail(const Error& error) {
    failure_ = error;
    Drain();
  }

  // A kernel has its buffers until its stream has passed it. One that was still being launched
  // may reach its stream until the abort is over.
  bool Drain() {
    Guard([&] { communicator_.BeginAbort(); });
    const bool launch_is_over = !called_.empty() && communicator_.aborted();
    if (launch_is_over && Guard([&] { RecordEvents(); }) != PLAIT_OK) {
      // The stream is broken, and runs nothing.
      for (const plait_task* task : std::exchange(called_, {})) Complete(*task);
    }
    return CompleteFinished() || launch_is_over;
  }

  int ranks_;
  Communicator communicator_;
  std::deque<const plait_task*> called_;
  std::optional<ncclRedOp_t> reduction_;
  std::deque<Launch> launched_;
  std::vector<CUevent> spare_events_;
  std::atomic<bool> aborted_ = false;
  std::optional<Error> failure_;
};

}  // namespace plait::nccl
