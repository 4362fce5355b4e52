#include "autograd_reducer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <cassert>
#include <chrono>

#include "tensors.h"

namespace plait::libtorch::detail {
namespace {

// A ddp::Observer. Its events have the names that torch.distributed's calls have on Plait.
std::function<void()> RecordInProfiler(const Op& op) {
  if (!at::hasCallbacks()) return {};
  const auto record = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  if (!record->isActive()) return {};
  const char* const name = op.kind == PLAIT_ALLREDUCE   ? "plait:all_reduce"
                           : op.kind == PLAIT_BROADCAST ? "plait:broadcast"
                                                        : "plait:all_gather";
  const c10::IValue shape =
      at::Tensor(at::detail::empty_meta({static_cast<int64_t>(op.count)}, ScalarTypeOf(op.type)));
  record->_setAsync();
  record->before(name, c10::ArrayRef<const c10::IValue>(&shape, 1));
  // The profiler's state is thread-local, and the operation may end on another thread.
  return at::wrapPropagateTLSState([record] { record->end(); });
}

Tensors TensorsOf(const std::vector<NamedTensor>& named) {
  Tensors tensors;
  for (const NamedTensor& each : named) tensors.push_back(each.tensor);
  return tensors;
}

}  // namespace

// The post hook of a parameter's AccumulateGrad node.
class AutogradReducer::ParameterHook final : public ReplicaHook, public AllocationHook {
 public:
  ParameterHook(const AutogradReducer& owner, size_t index)
      : ReplicaHook(owner.owner_), owner_(owner.self_), index_(index) {}

  Tensors operator()(const Tensors& outputs, const Tensors& inputs) override {
    if (const auto owner = owner_.lock()) owner->AfterAccumulate(index_, inputs[0]);
    return outputs;
  }
  c10::DataPtr TryAllocate(size_t bytes) override {
    c10::DataPtr memory;
    IfInStep([&](Gradient& gradient) { memory = gradient.TryAllocate(bytes); });
    return memory;
  }
  void OnAllocated(size_t bytes, const void* memory) override {
    IfInStep([&](Gradient& gradient) { gradient.OnAllocated(bytes, memory); });
  }

 private:
  // An allocation must not wait for the lock, since its thread may hold the GIL.
  void IfInStep(c10::function_ref<void(Gradient&)> body) const {
    const std::shared_ptr<AutogradReducer> owner = owner_.lock();
    if (!owner || !owner->options.gradient_as_bucket_view) return;
    const std::unique_lock lock(owner->mutex, std::try_to_lock);
    if (!lock) return;
    owner->mutex.AssertHeld();
    if (owner->step_ ? owner->step_->IsCurrent() : owner->policy.expects_step())
      body(owner->gradients[index_]);
  }

  std::weak_ptr<AutogradReducer> owner_;
  size_t index_;
};

// Abandons a step whose backward pass fails: the pass then drops its callbacks, which own this.
class AutogradReducer::StepGuard {
 public:
  StepGuard(AutogradReducer& owner, uint64_t step) : owner_(owner.self_), step_(step) {}
  StepGuard(const StepGuard&) = delete;
  StepGuard& operator=(const StepGuard&) = delete;
  ~StepGuard() {
    try {
      IfInProgress([](AutogradReducer& self) PLAIT_REQUIRES(self.mutex) { self.AbandonStep(); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): the group is gone, so no rank is waiting.
    }
  }

  void IfInProgress(c10::function_ref<void(AutogradReducer&)> body) {
    const std::shared_ptr<AutogradReducer> owner = owner_.lock();
    if (!owner) return;
    const RecursiveLock lock(owner->mutex);
    if (owner->step_ && owner->steps_begun_ == step_) owner->Locked([&] { body(*owner); });
  }
  // A finished pass may be freed under the GIL, where the destructor must not wait for the lock.
  void Dismiss() { owner_.reset(); }

 private:
  std::weak_ptr<AutogradReducer> owner_;
  uint64_t step_;
};

AutogradReducer::AutogradReducer(const Group& group,
                                 const std::vector<NamedTensor>& named_parameters,
                                 const std::vector<NamedTensor>& buffers, ReplicaOptions chosen)
    : options(std::move(chosen)),
      parameters(TensorsOf(named_parameters)),
      device(parameters.empty() ? at::kCPU : parameters[0].device()),
      policy(parameters, options.find_unused_parameters),
      accumulators_(parameters.size()) {
  std::vector<ddp::Parameter> described;
  for (const NamedTensor& named : named_parameters) described.push_back(Describe(named, device));
  for (const NamedTensor& named : buffers) {
    described.push_back(Describe({named.name, named.tensor.detach()}, named.tensor.device()));
  }
  if (options.compression)
    compression_ = std::make_shared<CompressionHook>(*options.compression, device);
  options.around([&]() PLAIT_REQUIRES(mutex) {
    const std::string backend = options.backend.empty() ? group.backend() : options.backend;
    reducer = std::make_unique<ddp::Reducer>(
        group, described,
        ddp::Options{
            .bucket_bytes = options.bucket_bytes,
            .provider = device.is_cpu() ? nullptr : FindProvider(device, backend).second,
            .device = device.index(),
            .while_waiting = options.while_waiting,
            .observer = RecordInProfiler,
            .copy_on_fork = options.gradient_as_bucket_view,
            .allocate = [where = device](uint64_t bytes) { return AllocateOn(where, bytes); },
            .before_move = [this]() PLAIT_REQUIRES(mutex) { ReleaseBuckets(); },
            .before_following = options.before_following});
  });
  reducer->set_hook(compression_);
  for (size_t i = 0; i < parameters.size(); ++i) {
    gradients.emplace_back(*reducer, i, named_parameters[i], described[i].row != 0, options);
  }
  if (device.is_cpu() && options.gradient_as_bucket_view) InstallBucketAllocator();
}

AutogradReducer::~AutogradReducer() {
  try {
    if (step_) Locked([&]() PLAIT_REQUIRES(mutex) { AbandonStep(); });
  } catch (...) {
    // Leaked: within a step its destructor would use the group, which is gone.
    std::ignore = reducer.release();
  }
}

void AutogradReducer::Attach(const std::shared_ptr<Replica>& owner) {
  owner_ = owner;
  self_ = std::shared_ptr<AutogradReducer>(owner, this);
  const RecursiveLock lock(mutex);
  HookParameters();
}

void AutogradReducer::Locked(c10::function_ref<void()> body) {
  TORCH_CHECK(getpid() == process_,
              "a forked child cannot take part in its parent's training; use the model without "
              "its wrapper");
  options.around([&] {
    const RecursiveLock lock(mutex);
    const at::NoGradGuard no_grad;
    body();
  });
}

void AutogradReducer::AwaitOtherSteps(RecursiveLock& lock) {
  while (step_ && !step_->IsCurrent()) {
    if (step_->HasFailed()) return Locked([&]() PLAIT_REQUIRES(mutex) { AbandonStep(); });
    TORCH_CHECK(device.is_cpu() || CurrentPass() == nullptr,
                "two backward passes reached the model at once, outside no_sync; on a device they "
                "must run one after the other");
    step_ended_.wait_for(lock, std::chrono::milliseconds(50));
    if (options.while_waiting) options.while_waiting();
  }
}

bool AutogradReducer::HookGraph(uint64_t first_node, const Tensors& outputs) {
  const RecursiveLock lock(mutex);
  for (const auto& [node, key] : std::exchange(leaf_hooks_, {})) node->del_post_hook(key);
  if (!HookParameters() || !require_backward_grad_sync) {
    policy.AfterNoSyncForward();
    return false;
  }
  const std::shared_ptr<ForwardPass> forward = policy.AfterSyncedForward(first_node);
  for (const at::Tensor& output : outputs) {
    HookOutput(output, forward);
    // An in-place operation on a view takes the view's own node out of the graph.
    if (output.is_view()) HookOutput(at::Tensor(output._base()), forward);
  }
  return true;
}

std::function<void()> AutogradReducer::IfAlive(std::function<void(AutogradReducer&)> hook) {
  return [weak = self_, hook = std::move(hook)] {
    if (const std::shared_ptr<AutogradReducer> self = weak.lock()) hook(*self);
  };
}

// Hooks every parameter that is not frozen, and returns whether there is one. Hooks that the
// program adds to an AccumulateGrad node later run after these.
bool AutogradReducer::HookParameters() {
  bool any = false;
  for (size_t i = 0; i < gradients.size(); ++i) {
    gradients[i].CheckParameterUnchanged();
    if (!parameters[i].requires_grad()) continue;
    any = true;
    NodePointer accumulator = torch::autograd::impl::grad_accumulator(parameters[i]);
    if (accumulator == accumulators_[i]) continue;
    const auto before = [i, node = accumulator.get()](AutogradReducer& self) {
      // Distributed autograd calls the node's hooks without running the node.
      if (torch::autograd::get_current_node().get() == node) self.BeforeAccumulate(i);
    };
    AddPreHook(*accumulator, IfAlive(before));
    accumulator->add_post_hook(std::make_unique<ParameterHook>(*this, i));
    accumulators_[i] = std::move(accumulator);
  }
  return any;
}

// Outputs are hooked so that a rank that used no parameter at all still takes part in the step.
void AutogradReducer::HookOutput(const at::Tensor& output,
                                 const std::shared_ptr<ForwardPass>& forward) {
  // A CPU model's pass is identified by its thread, and this node would run on a device's thread.
  if (!output.requires_grad() || (device.is_cpu() && !output.is_cpu())) return;
  const NodePointer node = torch::autograd::impl::gradient_edge(output).function;
  const uintptr_t key = AddPostHook(
      *node, IfAlive([forward](AutogradReducer& self) { self.OnOutputReached(forward); }), owner_);
  if (output.is_leaf()) leaf_hooks_.emplace_back(node, key);
}

void AutogradReducer::OnOutputReached(const std::shared_ptr<ForwardPass>& forward) {
  if (CurrentPass() == nullptr) return;
  if (CurrentPass()->exec_info_.empty()) {
    RecursiveLock lock(mutex);
    AwaitOtherSteps(lock);
    if (!step_ && (require_backward_grad_sync || policy.expects_step())) BeginStep(forward);
  } else if (at::GradMode::is_enabled()) {
    // autograd.grad with create_graph builds a graph that may have no node of the forward pass.
    const RecursiveLock lock(mutex);
    if (!step_) policy.ExpectAllGradients();
  }
}

void AutogradReducer::BeforeAccumulate(size_t index) {
  if (CurrentPass() == nullptr || getpid() != process_) return;
  RecursiveLock lock(mutex);
  AwaitOtherSteps(lock);
  if (!step_ && policy.ExpectsGradient(index)) BeginStep();
  BeginStepIfSynced();
  if (step_) Locked([&]() PLAIT_REQUIRES(mutex) { gradients[index].BeforeAccumulate(); });
}

void AutogradReducer::AfterAccumulate(size_t index, const at::Tensor& incoming) {
  if (getpid() != process_) return;
  const RecursiveLock lock(mutex);
  gradients[index].MarkUsed();
  // The model may be used without its wrapper, even once the group is gone.
  if (!step_ || !step_->IsCurrent()) return;
  policy.OnGradient(index);
  Locked([&]() PLAIT_REQUIRES(mutex) {
    try {
      gradients[index].AfterAccumulate(incoming);
    } catch (...) {
      FailStep();
      throw;
    }
  });
}

void AutogradReducer::BeginStepIfSynced() {
  if (step_ || !policy.IsFirstLookAtPass() || !require_backward_grad_sync) return;
  if (policy.ReachesSyncedForward()) return BeginStep();
  if (CurrentPass()->reentrant_depth_ == 0) return;
  // A reentrant checkpoint builds its graph anew. The forward pass's node is in the outer graph.
  AfterPass([] {}, IfAlive([](AutogradReducer& self) {
              RecursiveLock lock(self.mutex);
              self.AwaitOtherSteps(lock);
              self.BeginStepIfSynced();
            }));
}

void AutogradReducer::BeginStep(const std::shared_ptr<ForwardPass>& through) {
  Locked([&]() PLAIT_REQUIRES(mutex) {
    assert(!step_);
    if (!policy.BeginStep(through)) {
      reducer->ContinueLastStep();
      for (Gradient& gradient : gradients) gradient.ContinueLastStep(joined_factor_);
    }
    FinishAfterBackward(std::make_shared<StepGuard>(*this, ++steps_begun_));
  });
}

void AutogradReducer::FinishAfterBackward(const std::shared_ptr<StepGuard>& guard) {
  const auto finish = [guard](AutogradReducer& self) PLAIT_REQUIRES(self.mutex) {
    guard->Dismiss();
    self.FinishStep();
  };
  const auto move_to_outer_pass = [guard](AutogradReducer& self) PLAIT_REQUIRES(self.mutex) {
    self.FinishAfterBackward(guard);
  };
  AfterPass([=] { guard->IfInProgress(finish); }, [=] { guard->IfInProgress(move_to_outer_pass); });
  step_.emplace(device.is_cpu());
}

void AutogradReducer::FinishStep() try {
  for (Gradient& gradient : gradients) gradient.Finalize();
  reducer->Finish(CurrentStreamHandle(device));
  EndStep();
  CopyBucketsToGrads();
} catch (...) {
  FailStep();
  throw;
}

void AutogradReducer::EndStep() {
  step_.reset();
  policy.EndStep();
  step_ended_.notify_all();
}

void AutogradReducer::EndBatch() {
  policy.ExpectNothing();
  joined_factor_ = 1;
}

void AutogradReducer::CopyBucketsToGrads() {
  for (Gradient& gradient : gradients) gradient.CopyBucketToGrad();
  joined_factor_ = static_cast<double>(reducer->divisor()) / reducer->active();
  const void* const first = reducer->buckets().empty() ? nullptr : reducer->buckets()[0].data.get();
  if (std::exchange(first_bucket_, first) != first && compression_) compression_->ReleaseBuckets();
}

void AutogradReducer::ReleaseBuckets() {
  for (Gradient& gradient : gradients) gradient.ReleaseBucket();
  if (compression_) compression_->ReleaseBuckets();
}

void AutogradReducer::AbandonStep() {
  if (step_) FailStep();
}

void AutogradReducer::FailStep() {
  reducer->Abandon("its backward pass failed");
  DiscardGradients();
}

// So that an optimizer cannot apply gradients that are half averaged.
void AutogradReducer::DiscardGradients() {
  EndStep();
  EndBatch();
  for (Gradient& gradient : gradients) gradient.Discard();
}

bool AutogradReducer::Recover(const Group& survivors) {
  DiscardGradients();
  if (!reducer->Recover(survivors, CurrentStreamHandle(device))) return false;
  CopyBucketsToGrads();
  return true;
}

void AutogradReducer::Regroup(const Group& group, int32_t root) {
  DiscardGradients();
  reducer->Regroup(group, root, CurrentStreamHandle(device));
}

}  // namespace plait::libtorch::detail
