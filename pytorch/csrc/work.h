// An operation as PyTorch's Work.
#pragma once

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "pytorch/csrc/completion_thread.h"
#include "pytorch/csrc/operation.h"

namespace plait::pytorch {

class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, const char* title, const std::vector<at::Tensor>& inputs,
       std::shared_ptr<Operation> operation, std::shared_ptr<CompletionThread> thread,
       uint64_t sequence)
      : c10d::Work(rank, type, at::hasCallbacks() ? title : nullptr,
                   at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
        operation_(std::move(operation)),
        completion_thread_(std::move(thread)),
        sequence_(sequence) {
    if (recordFunctionEndCallback_) operation_->OnDelivery(std::move(recordFunctionEndCallback_));
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): its tensors must not be freed while they are in use.
  ~Work() override {
    if (!operation_->is_finished() && operation_.use_count() == 1)
      operation_->ReleaseTensorsIfFollowed();
    WatchInBackground();
  }

  bool isCompleted() override { return operation_->posted() && operation_->AwaitCompletion(0ms); }
  bool isSuccess() const override { return !operation_->error(); }
  std::exception_ptr exception() const override { return operation_->error(); }
  uint64_t getSequencenumber() const override { return sequence_; }
  std::vector<at::Tensor> result() override { return operation_->results(); }
  void synchronize() override { operation_->Wait(); }
  void blockCurrentStream() override { operation_->Wait(); }

  int sourceRank() const override {
    operation_->StartTimeouts();
    WithoutGil([&] {
      while (!operation_->AwaitCompletion(kSignalInterval)) CheckSignals();
    });
    return operation_->source();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    operation_->Wait(timeout > kNoTimeout ? std::optional(timeout) : std::nullopt);
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    }
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::intrusive_ptr<c10::ivalue::Future> future = operation_->Future();
    // Plait is not told of a wait for the future.
    operation_->StartTimeouts();
    // A callback may go on to wait for this future, and so block the completion thread.
    if (CompletionThread::IsCurrentThread() && operation_->posted()) {
      operation_->in_order() ? DeliverHere() : WatchOnNewThread();
    }
    WatchInBackground();
    return future;
  }

  void WatchInBackground() {
    if (!operation_->is_finished() && !watched_.exchange(true))
      completion_thread_->Watch(operation_);
  }

 private:
  void DeliverHere() {
    WithoutGil([&] {
      while (!operation_->AwaitDelivery(kSignalInterval)) CheckSignals();
    });
  }

  // A send or receive cannot be awaited here: it may depend on one that is yet to be posted.
  void WatchOnNewThread() {
    watched_ = true;
    const auto another = std::make_shared<CompletionThread>();
    another->Watch(operation_);
    another->StopWhenIdle();
  }

  const std::shared_ptr<Operation> operation_;
  const std::shared_ptr<CompletionThread> completion_thread_;
  const uint64_t sequence_;
  std::atomic<bool> watched_ = false;
};

inline c10::intrusive_ptr<c10d::Work> CompletedWork() {
  const auto done = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  done->markCompleted(c10::IValue(std::vector<at::Tensor>()));
  return c10d::Work::create_from_future(done);
}

}  // namespace plait::pytorch
