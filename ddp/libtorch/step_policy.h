// Decides which backward passes are steps, that is, have their gradients averaged.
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
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "backward_pass.h"

namespace plait::libtorch::detail {

// A forward pass outside no_sync. Autograd numbers each thread's nodes in sequence, so a range of
// numbers finds the pass's part of any graph, wherever the program kept its results.
struct ForwardPass {
  uint64_t thread;
  uint64_t first_node;
  uint64_t end_node;
  bool has_had_step = false;
};

class StepPolicy {
 public:
  // `find_unused` turns the third case off.
  StepPolicy(const Tensors& parameters, bool find_unused)
      : parameters_(parameters), find_unused_(find_unused), left_out_(parameters.size()) {}

  // The result is for the hooks on the pass's outputs to give to BeginStep.
  std::shared_ptr<ForwardPass> AfterSyncedForward(uint64_t first_node) {
    // An older forward pass is still found through the hooks on its outputs.
    constexpr size_t kMaxForwards = 1024;
    ExpectStep();
    find_unused_ ? ExpectNoGradients() : ExpectAllGradients();
    if (forwards_.size() == kMaxForwards) forwards_.pop_front();
    return forwards_.emplace_back(std::make_shared<ForwardPass>(ForwardPass{
        at::RecordFunction::currentThreadId(), first_node, at::sequence_number::peek()}));
  }

  void AfterNoSyncForward() {
    has_new_batch_ = false;
    ExpectNoGradients();
  }

  // The second case: the next backward pass that reaches a parameter is a step.
  void ExpectStep() { expects_step_ = has_new_batch_ = true; }
  bool expects_step() const { return expects_step_; }

  // The third case, for every parameter, until the next forward pass or a change of the model.
  void ExpectAllGradients() {
    left_out_.assign(left_out_.size(), true);
    versions_ = SumOfVersions();
  }

  void ExpectNothing() {
    EndStep();
    ExpectNoGradients();
  }

  // Whether a gradient of this parameter begins a step, by the second or third case.
  bool ExpectsGradient(size_t parameter) {
    if (!expects_step_ && left_out_[parameter] && versions_ != SumOfVersions()) ExpectNoGradients();
    return expects_step_ || left_out_[parameter];
  }

  // These two decide the first case. A pass's graph never changes, so it is searched only once.
  bool IsFirstLookAtPass() {
    const uint64_t id = CurrentPass()->id_;
    return std::exchange(searched_[id % searched_.size()], id + 1) != id + 1;
  }

  bool ReachesSyncedForward() const { return !ReachedForwards().empty(); }

  // The current pass is a step. `through` is a forward pass that it is known to reach, or null.
  // Returns whether the step is on a new batch, and not a further one on the last.
  bool BeginStep(const std::shared_ptr<ForwardPass>& through) {
    std::vector<ForwardPass*> reached = ReachedForwards();
    if (through) reached.push_back(through.get());
    bool is_new = has_new_batch_;
    for (ForwardPass* const pass : reached) is_new |= !std::exchange(pass->has_had_step, true);
    return is_new;
  }

  void OnGradient(size_t parameter) { left_out_[parameter] = false; }
  // Not part of BeginStep, since checkpointing may run the forward pass again within the step.
  void EndStep() { expects_step_ = has_new_batch_ = false; }

 private:
  // The forward passes that made a node of the current backward pass's graph.
  std::vector<ForwardPass*> ReachedForwards() const {
    if (forwards_.empty()) return {};
    std::vector<std::pair<uint64_t, uint64_t>> nodes;
    const auto note = [&](const torch::autograd::Node* node) {
      nodes.emplace_back(node->thread_id(), node->sequence_nr());
    };
    std::ranges::for_each(CurrentPass()->graph_roots_, note);
    std::ranges::for_each(CurrentPass()->nodes_in_graph_, note);
    std::ranges::sort(nodes);
    std::vector<ForwardPass*> reached;
    for (const std::shared_ptr<ForwardPass>& pass : forwards_) {
      const auto first = std::ranges::lower_bound(nodes, std::pair(pass->thread, pass->first_node));
      if (first != nodes.end() && *first < std::pair(pass->thread, pass->end_node)) {
        reached.push_back(pass.get());
      }
    }
    return reached;
  }

  void ExpectNoGradients() { left_out_.assign(left_out_.size(), false); }

  int64_t SumOfVersions() const {
    int64_t sum = 0;
    for (const at::Tensor& each : parameters_) sum += each.is_inference() ? 0 : each._version();
    return sum;
  }

  const Tensors& parameters_;
  bool find_unused_;
  std::deque<std::shared_ptr<ForwardPass>> forwards_;
  bool expects_step_ = false;
  bool has_new_batch_ = false;  // No forward pass under no_sync has come since ExpectStep.
  std::vector<bool> left_out_;
  int64_t versions_ = 0;                 // As of ExpectAllGradients.
  std::array<uint64_t, 16> searched_{};  // Recent backward passes' ids, plus one.
};

}  // namespace plait::libtorch::detail
