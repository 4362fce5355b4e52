#include "rpc/autograd/pass.h"

#include <utility>

#include "rpc/autograd/contexts.h"

namespace plait::rpc::detail {

void Pass::ThrowIfFailed() const {
  if (failure_) throw failure_->ToError();
}

std::map<int32_t, std::vector<Port>> Pass::Mark(Engine& engine, std::span<const Variable> losses,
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

std::unique_ptr<Subgraph> Pass::Start() {
  const MutexLock lock(mutex_);
  ThrowIfFailed();
  if (subgraph_ && !subgraph_->local) {
    throw Error(PLAIT_ERROR_INVALID, "a gradient came that nothing awaited");
  }
  return std::move(subgraph_);
}

void Pass::PutGradients(Frame frame) {
  const MutexLock lock(mutex_);
  if (!failure_) gradients_.push_back(std::move(frame));
  has_input_ = true;
}

std::optional<Frame> Pass::TakeGradients() {
  const MutexLock lock(mutex_);
  ThrowIfFailed();
  if (gradients_.empty()) return std::nullopt;
  Frame frame = std::move(gradients_.front());
  gradients_.pop_front();
  has_input_ = !gradients_.empty();
  return frame;
}

std::shared_ptr<void> Pass::Fail(const Failure& failure) {
  const MutexLock lock(mutex_);
  if (failure_) return nullptr;
  failure_ = failure;
  has_input_ = true;
  return std::make_shared<std::pair<std::unique_ptr<Subgraph>, std::deque<Frame>>>(
      std::move(subgraph_), std::exchange(gradients_, {}));
}

std::optional<Failure> Pass::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

}  // namespace plait::rpc::detail
