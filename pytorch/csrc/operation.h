// One call of PyTorch's: Plait's operations, their tensors, and the copies that follow them.
//
// One thread builds and posts it. From then on it is thread-safe. It is delivered when its result
// may be used: on the host when it is complete, and on a device when it is enqueued.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>

#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "pytorch/csrc/devices.h"
#include "pytorch/csrc/interpreter.h"

namespace plait::pytorch {

class Operation {
 public:
  // These give plain tensors, which live until it is complete.
  at::Tensor Input(const at::Tensor& tensor);
  // What is written there ends up in `tensor`.
  at::Tensor Output(const at::Tensor& tensor, bool keeps_values = false);
  at::Tensor Scratch(int64_t elements, const at::Tensor& like);
  // One after the other.
  at::Tensor Packed(const std::vector<at::Tensor>& inputs);
  at::Tensor Unpacked(const std::vector<at::Tensor>& outputs);
  const uint64_t* Counts(std::vector<uint64_t> counts);

  void Add(const Op& op) { ops_.push_back(op); }
  void Afterwards(std::function<void()> step) { steps_.push_back(std::move(step)); }
  void Returns(const std::vector<at::Tensor>& tensors);
  // Makes it do what `other` would have, too.
  void Absorb(Operation& other);
  void SetTimeout(std::chrono::milliseconds timeout);
  // As on Gloo, its sends and receives may then stand for any time until StartTimeouts. Not if they
  // block a stream.
  void DeferTimeouts() { defers_timeouts_ = true; }
  // Nothing if it has no tensors.
  std::optional<c10::Device> device() const;

  void Post(const std::shared_ptr<const Group>& group, const std::optional<Placement>& placement);
  void StartTimeouts();
  // Its delivery first delivers `earlier`, a collective that was posted before it.
  void Follow(std::weak_ptr<Operation> earlier);
  // In place of posting it.
  void Refuse(std::exception_ptr error);

  // These wait at most `patience`, and deliver it if they can.
  bool AwaitDelivery(std::chrono::milliseconds patience);
  bool AwaitCompletion(std::chrono::milliseconds patience);
  // Until Ctrl-C, or `timeout`. Throws its failure. Orders the current stream after it.
  void Wait(std::optional<std::chrono::milliseconds> timeout = {});

  // Whether it is known to be delivered, and to need its tensors no more.
  bool over() const { return over_; }
  bool has_steps() const { return has_steps_; }
  // Whether the program was told that it may go on, as on a device it is before the end.
  bool promised() const;
  bool posted() const { return posted_; }
  bool in_order() const { return in_order_; }
  std::exception_ptr error() const;
  // A failure that came after its delivery.
  std::string late_failure() const;
  int source() const;
  const std::vector<at::Tensor>& results() const { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> Future();
  // Runs once it is delivered.
  void OnDelivery(std::function<void()> hook);
  // For its last work. Once the call's stream has been made to follow it, that order guards its
  // tensors: PyTorch reuses freed memory only on the stream that it was allocated on.
  void ReleaseTensorsIfFollowed();

 private:
  bool Reach(plait_state goal, std::chrono::milliseconds patience);
  std::optional<Error> FailureOf(size_t index, plait_status status,
                                 const plait_result& result) const;
  void DeliverEarlier();
  void Deliver();
  void RunSteps();
  void Mark(c10::ivalue::Future& future, const std::exception_ptr& error) const;

  std::vector<Op> ops_;
  std::list<std::vector<uint64_t>> counts_;
  std::vector<at::Tensor> kept_;
  std::vector<std::function<void()>> steps_;
  std::vector<at::Tensor> results_;
  std::optional<c10::Stream> stream_;
  std::optional<c10::Stream> origin_;  // Was current at the call, and so owns the temporaries.
  std::weak_ptr<const Group> group_;
  std::vector<Request> requests_;
  std::atomic<bool> defers_timeouts_ = false;
  bool in_order_ = false;  // It completes after the group's earlier collectives.
  bool has_steps_ = false;
  std::atomic<bool> posted_ = false;
  std::atomic<bool> over_ = false;

  mutable std::mutex mutex_;
  bool delivered_ = false;
  bool waited_ = false;
  bool origin_follows_ = false;
  std::weak_ptr<Operation> earlier_;
  std::exception_ptr error_;
  std::string late_failure_;
  std::optional<int> source_;
  std::optional<c10::Event> ready_;
  std::vector<std::function<void()>> hooks_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace plait::pytorch
