// Decides which backward passes are steps. Not for direct use: see plait/libtorch/ddp.hpp.
//
// A backward pass that reaches a parameter is a step in any of these cases:
//
//   - It goes through the graph of a forward pass outside no_sync, and is outside no_sync itself.
//   - It is the first since such a forward pass, whatever its graph.
//   - The passes since that forward pass have all left this parameter out, and no optimizer has
//     changed the model yet.
//
// The last two are what PyTorch's DistributedDataParallel averages. Any other pass is on the model
// without its wrapper, or on a batch under no_sync, and involves no other rank.
#ifndef PLAIT_LIBTORCH_STEP_POLICY_HPP_
#define PLAIT_LIBTORCH_STEP_POLICY_HPP_

#include <array>
#include <memory>
#include <vector>

#include "plait/libtorch/passes.hpp"

namespace plait::libtorch::detail {

class StepPolicy {
 public:
  // With `find_unused`, a parameter that a step leaves out is not awaited any longer.
  StepPolicy(std::vector<at::Tensor> parameters, bool find_unused)
      : parameters_(std::move(parameters)),
        find_unused_(find_unused),
        left_out_(parameters_.size()) {}

  // The result is for the hooks on its outputs.
  std::shared_ptr<ForwardPass> AfterSyncedForward(uint64_t first_node) {
    Arm();
    find_unused_ ? StopAwaiting() : AwaitEveryParameter();
    return forwards_.Add(first_node);
  }
  void AfterLocalForward() {
    has_new_batch_ = false;
    StopAwaiting();
  }

  // The next backward pass that reaches a parameter is a step.
  void Arm() { is_armed_ = has_new_batch_ = true; }
  bool is_armed() const { return is_armed_; }
  void Disarm() {
    EndStep();
    StopAwaiting();
  }
  // Until the next forward pass, or until the model changes.
  void AwaitEveryParameter() {
    left_out_.assign(left_out_.size(), true);
    versions_ = Versions();
  }

  bool Awaits(size_t parameter) {
    if (!is_armed_ && left_out_[parameter] && versions_ != Versions()) StopAwaiting();
    return is_armed_ || left_out_[parameter];
  }

  // True the first time that it is asked in the current pass, whose graph never changes.
  bool IsNewPass() {
    const uint64_t id = CurrentPass()->id_;
    return std::exchange(examined_[id % examined_.size()], id + 1) != id + 1;
  }
  bool ReachesSyncedForward() const { return !forwards_.ReachedBy(*CurrentPass()).empty(); }

  // The current pass is a step. `through` is a forward pass that it is known to reach, or null.
  // Returns whether the step is on a new batch, and not a further one on the last.
  bool BeginStep(const std::shared_ptr<ForwardPass>& through) {
    ForwardLog::Passes reached = forwards_.ReachedBy(*CurrentPass());
    if (through) reached.push_back(through);
    bool is_new = has_new_batch_;
    for (const auto& pass : reached) is_new |= !std::exchange(pass->has_had_step, true);
    return is_new;
  }
  void Arrive(size_t parameter) { left_out_[parameter] = false; }
  // Not at its beginning, since checkpointing may run the forward pass again within the step.
  void EndStep() { is_armed_ = has_new_batch_ = false; }

 private:
  void StopAwaiting() { left_out_.assign(left_out_.size(), false); }

  int64_t Versions() const {
    int64_t sum = 0;
    for (const at::Tensor& each : parameters_) sum += each.is_inference() ? 0 : each._version();
    return sum;
  }

  std::vector<at::Tensor> parameters_;
  bool find_unused_;
  ForwardLog forwards_;
  bool is_armed_ = false;
  bool has_new_batch_ = false;  // It is armed, and no forward pass under no_sync has come since.
  std::vector<bool> left_out_;
  int64_t versions_ = 0;                 // From when the parameters were first awaited.
  std::array<uint64_t, 16> examined_{};  // Recent passes' numbers, plus one.
};

}  // namespace plait::libtorch::detail

#endif  // PLAIT_LIBTORCH_STEP_POLICY_HPP_
