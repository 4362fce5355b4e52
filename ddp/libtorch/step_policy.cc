#include "step_policy.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <utility>

#include "backward_pass.h"

namespace plait::libtorch::detail {

std::shared_ptr<ForwardPass> StepPolicy::AfterSyncedForward(uint64_t first_node) {
  // An older forward pass is still found through the hooks on its outputs.
  constexpr size_t kMaxForwards = 1024;
  ExpectStep();
  find_unused_ ? ExpectNoGradients() : ExpectAllGradients();
  if (forwards_.size() == kMaxForwards) forwards_.pop_front();
  return forwards_.emplace_back(std::make_shared<ForwardPass>(
      ForwardPass{at::RecordFunction::currentThreadId(), first_node, at::sequence_number::peek()}));
}

void StepPolicy::AfterNoSyncForward() {
  has_new_batch_ = false;
  ExpectNoGradients();
}

void StepPolicy::ExpectAllGradients() {
  left_out_.assign(left_out_.size(), true);
  versions_ = SumOfVersions();
}

void StepPolicy::ExpectNothing() {
  EndStep();
  ExpectNoGradients();
}

bool StepPolicy::ExpectsGradient(size_t parameter) {
  if (!expects_step_ && left_out_[parameter] && versions_ != SumOfVersions()) ExpectNoGradients();
  return expects_step_ || left_out_[parameter];
}

bool StepPolicy::IsFirstLookAtPass() {
  const uint64_t id = CurrentPass()->id_;
  return std::exchange(searched_[id % searched_.size()], id + 1) != id + 1;
}

bool StepPolicy::BeginStep(const std::shared_ptr<ForwardPass>& through) {
  std::vector<ForwardPass*> reached = ReachedForwards();
  if (through) reached.push_back(through.get());
  bool is_new = has_new_batch_;
  for (ForwardPass* const pass : reached) is_new |= !std::exchange(pass->has_had_step, true);
  return is_new;
}

std::vector<ForwardPass*> StepPolicy::ReachedForwards() const {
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

int64_t StepPolicy::SumOfVersions() const {
  int64_t sum = 0;
  for (const at::Tensor& each : parameters_) sum += each.is_inference() ? 0 : each._version();
  return sum;
}

}  // namespace plait::libtorch::detail
