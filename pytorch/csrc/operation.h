// One call of PyTorch's: Plait's operations, their tensors, and epilogues that copy the results.
//
// One thread builds and posts it. From then on it is thread-safe. It is delivered when its result
// may be used: on the host when it is complete, and on a device when it is enqueued.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "plait/mutex.hpp"
#include "pytorch/csrc/device_call.h"
#include "pytorch/csrc/error_state.h"
#include "pytorch/csrc/interpreter.h"

namespace plait::pytorch {

class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  // These return plain tensors (see IsPlain), which live until the operation is complete.
  at::Tensor Input(const at::Tensor& tensor);
  // What is written to the result ends up in `tensor`.
  at::Tensor Output(const at::Tensor& tensor, bool keeps_values = false);
  at::Tensor Scratch(int64_t elements, const at::Tensor& like);
  // One flat tensor in place of a list.
  at::Tensor FlatInput(const std::vector<at::Tensor>& inputs);
  at::Tensor FlatOutput(const std::vector<at::Tensor>& outputs);
  const uint64_t* Counts(std::vector<uint64_t> counts);

  void Add(const Op& op) { ops_.push_back(op); }
  void AddEpilogue(std::function<void()> epilogue) { epilogues_.push_back(std::move(epilogue)); }
  void Returns(const std::vector<at::Tensor>& tensors);
  // Takes over the contents of `other`, for coalescing.
  void Merge(Operation& other);
  void SetTimeout(std::chrono::milliseconds timeout);
  // As on Gloo, sends and receives have no timeout until StartTimeouts, unless they block a stream.
  void DeferTimeouts() { defers_timeouts_ = true; }
  // Nothing if it has no tensors.
  std::optional<c10::Device> device() const;

  void Post(const std::shared_ptr<const Group>& group, std::shared_ptr<ErrorState> error_state,
            const std::optional<Placement>& placement);
  // Waits until it is enqueued, if it must be now. Throws if it has failed by then.
  void EndPosting();
  void StartTimeouts();
  // Delivering this first delivers `earlier`, a collective that was posted before it.
  void DeliverAfter(std::weak_ptr<Operation> earlier);
  // For an operation that could not be posted.
  void Fail(std::exception_ptr error);

  // These wait at most `timeout`, and deliver it if they can.
  bool AwaitDelivery(std::chrono::milliseconds timeout);
  bool AwaitCompletion(std::chrono::milliseconds timeout);
  // Waits for delivery, Ctrl-C or `timeout`, and throws any failure. The current stream follows it.
  void Wait(std::optional<std::chrono::milliseconds> timeout = {});

  // Whether it is known to be delivered, and to need its tensors no more.
  bool is_finished() const { return is_finished_; }
  bool has_epilogue() const { return has_epilogue_; }
  bool is_delivered() const { return delivered_; }
  bool posted() const { return posted_; }
  bool in_order() const { return in_order_; }
  std::exception_ptr error() const;
  int source() const;
  const std::vector<at::Tensor>& results() const { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> Future();
  // Runs once it is delivered.
  void OnDelivery(std::function<void()> hook);
  // For when its last Work is destroyed. If the caller's stream already waits for the operation,
  // the tensors can go: PyTorch reuses freed memory only on the stream that it was allocated on.
  void ReleaseTensorsIfFollowed();

 private:
  bool AwaitState(plait_state goal, std::chrono::milliseconds timeout);
  std::optional<Error> FailureOf(size_t index, plait_status status,
                                 const plait_result& result) const;
  void AwaitFor(std::optional<std::chrono::milliseconds> timeout);
  void EndCall();
  void DeliverEarlier();
  void Deliver();
  void RunEpilogues();
  // Before a wait or a future tells the program that it is done. On a device it may still run.
  void ReportDone() PLAIT_REQUIRES(mutex_);
  // The result completes `future_`, and so runs its callbacks.
  std::function<void()> FutureCompletion() PLAIT_REQUIRES(mutex_);

  std::vector<Op> ops_;
  std::list<std::vector<uint64_t>> counts_;
  std::vector<at::Tensor> kept_;
  std::vector<std::function<void()>> epilogues_;
  std::vector<at::Tensor> results_;
  std::weak_ptr<const Group> group_;
  std::shared_ptr<ErrorState> error_state_;
  std::vector<Request> requests_;
  std::unique_ptr<DeviceCall> on_device_;
  std::atomic<bool> defers_timeouts_ = false;
  bool in_order_ = false;  // It completes after the group's earlier collectives.
  bool has_epilogue_ = false;
  std::atomic<bool> posted_ = false;
  std::atomic<bool> is_finished_ = false;

  mutable Mutex mutex_;
  std::atomic<bool> delivered_ = false;                  // Set under the mutex.
  bool reported_done_ PLAIT_GUARDED_BY(mutex_) = false;  // Only on a device.
  std::weak_ptr<Operation> earlier_ PLAIT_GUARDED_BY(mutex_);
  std::exception_ptr error_ PLAIT_GUARDED_BY(mutex_);
  std::optional<int> source_ PLAIT_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> hooks_ PLAIT_GUARDED_BY(mutex_);
  c10::intrusive_ptr<c10::ivalue::Future> future_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::pytorch
