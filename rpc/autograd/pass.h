// One worker's state of one backward pass. backward.h has the protocol.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <utility>

#include "plait/autograd.hpp"
#include "plait/mutex.hpp"
#include "rpc/autograd/contexts.h"
#include "rpc/calls.h"

namespace plait::rpc::detail {

using MessageId = std::pair<int32_t, uint64_t>;  // Its sender, and its number there.
using SentVariables = std::map<uint64_t, std::map<uint64_t, Variable>>;  // By message and index.

// The part of this worker's graph that discovery has found to lead to a loss.
struct Subgraph {
  std::unique_ptr<LocalPass> local;
  SentVariables sent;
  std::map<MessageId, size_t> received;  // How many tensors of each message.
};

// Thread-safe. Once it has failed, Mark, Start and TakeGradients throw the failure.
class Pass {
 public:
  Pass(uint64_t pass_id, uint64_t context_id) : id(pass_id), context(context_id) {}

  // Adds what `losses` and `sent` depend on to the subgraph. Returns the received tensors that this
  // newly reaches, by sender.
  std::map<int32_t, std::vector<Port>> Mark(Engine& engine, std::span<const Variable> losses,
                                            const SentVariables& sent) {
    std::vector<Variable> roots(losses.begin(), losses.end());
    const MutexLock lock(mutex_);
    ThrowIfFailed();
    if (!subgraph_) throw Error(PLAIT_ERROR_INVALID, "the backward pass has started already");
    if (!subgraph_->local) subgraph_->local = engine.BeginPass();
    for (const auto& [message, variables] : sent) {
      for (const auto& [index, variable] : variables) {
        if (subgraph_->sent[message].emplace(index, variable).second) roots.push_back(variable);
      }
    }
    std::map<int32_t, std::vector<Port>> fresh;
    for (const Port& port : subgraph_->local->Reach(roots)) {
      if (port.message == kConstantMessage) continue;
      if (port.context != context) {
        throw Error(PLAIT_ERROR_INVALID,
                    "the loss depends on a tensor that was received in another autograd context; "
                    "detach it");
      }
      ++subgraph_->received[{port.worker, port.message}];
      fresh[port.worker].push_back(port);
    }
    return fresh;
  }

  // Ends discovery. Only the first call gets the subgraph, and its caller must run the engine.
  std::unique_ptr<Subgraph> Start() {
    const MutexLock lock(mutex_);
    ThrowIfFailed();
    if (subgraph_ && !subgraph_->local) {
      throw Error(PLAIT_ERROR_INVALID, "a gradient came that nothing awaited");
    }
    return std::move(subgraph_);
  }

  void PutGradients(Frame frame) {
    const MutexLock lock(mutex_);
    if (!failure_) gradients_.push_back(std::move(frame));
    has_input_ = true;
  }

  // The oldest kGradient frame, if there is any.
  std::optional<Frame> TakeGradients() {
    const MutexLock lock(mutex_);
    ThrowIfFailed();
    if (gradients_.empty()) return std::nullopt;
    Frame frame = std::move(gradients_.front());
    gradients_.pop_front();
    has_input_ = !gradients_.empty();
    return frame;
  }

  // TakeGradients would return a frame, or throw.
  bool has_input() const { return has_input_; }

  // Only the first failure counts. It returns the pass's state, for the caller to free.
  std::shared_ptr<void> Fail(const Failure& failure) {
    const MutexLock lock(mutex_);
    if (failure_) return nullptr;
    failure_ = failure;
    has_input_ = true;
    return std::make_shared<std::pair<std::unique_ptr<Subgraph>, std::deque<Frame>>>(
        std::move(subgraph_), std::exchange(gradients_, {}));
  }

  std::optional<Failure> failure() const {
    const MutexLock lock(mutex_);
    return failure_;
  }

  const uint64_t id;
  const uint64_t context;

 private:
  void ThrowIfFailed() const PLAIT_REQUIRES(mutex_) {
    if (failure_) throw failure_->ToError();
  }

  std::atomic<bool> has_input_ = false;

  mutable Mutex mutex_;
  // Null once the pass has started or failed.
  std::unique_ptr<Subgraph> subgraph_ PLAIT_GUARDED_BY(mutex_) = std::make_unique<Subgraph>();
  std::deque<Frame> gradients_ PLAIT_GUARDED_BY(mutex_);
  std::optional<Failure> failure_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::rpc::detail
