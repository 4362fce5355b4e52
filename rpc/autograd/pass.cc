#include "rpc/autograd/pass.h"

#include <utility>

#include "rpc/autograd/contexts.h"

namespace plait::rpc::detail {

void Pass::ThrowIfFailed() const {
  if (failure_) throw failure_->ToError();
}

std::map<MessageName, std::vector<uint64_t>> Pass::Mark(Engine& engine,
                                                        std::optional<uint64_t> message,
                                                        const std::map<uint64_t, Variable>& roots) {
  std::vector<Variable> variables;
  for (const auto& [index, variable] : roots) variables.push_back(variable);

  const std::lock_guard lock(mutex_);
  ThrowIfFailed();
  if (!marks_) throw Error(PLAIT_ERROR_INVALID, "the backward pass has started already");
  if (!marks_->local) marks_->local = engine.BeginPass();
  if (message) marks_->sent[*message].insert(roots.begin(), roots.end());
  std::map<MessageName, std::vector<uint64_t>> fresh;
  for (const Port& port : marks_->local->Reach(variables)) {
    if (port.message == kConstantMessage) continue;
    if (port.context != context) {
      throw Error(PLAIT_ERROR_INVALID,
                  "the loss depends on a tensor that was received in another autograd context; "
                  "detach it");
    }
    const MessageName name(port.worker, port.message);
    ++marks_->received[name];
    fresh[name].push_back(port.index);
  }
  return fresh;
}

std::unique_ptr<Marks> Pass::Start() {
  const std::lock_guard lock(mutex_);
  ThrowIfFailed();
  if (marks_ && !marks_->local) {
    throw Error(PLAIT_ERROR_INVALID, "a gradient came that nothing awaited");
  }
  return std::move(marks_);
}

void Pass::PutGradients(Frame frame) {
  const std::lock_guard lock(mutex_);
  if (!failure_) gradients_.push_back(std::move(frame));
  has_news_ = true;
}

std::optional<Frame> Pass::TakeGradients() {
  const std::lock_guard lock(mutex_);
  ThrowIfFailed();
  if (gradients_.empty()) return std::nullopt;
  Frame frame = std::move(gradients_.front());
  gradients_.pop_front();
  has_news_ = !gradients_.empty();
  return frame;
}

std::shared_ptr<void> Pass::Fail(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (failure_) return nullptr;
  failure_ = failure;
  has_news_ = true;
  return std::make_shared<std::pair<std::unique_ptr<Marks>, std::deque<Frame>>>(
      std::move(marks_), std::exchange(gradients_, {}));
}

std::optional<Failure> Pass::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

}  // namespace plait::rpc::detail
