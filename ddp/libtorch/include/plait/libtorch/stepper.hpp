// Turns autograd's backward passes into a reducer's steps. Not for direct use: see
// plait/libtorch/ddp.hpp.
#ifndef PLAIT_LIBTORCH_STEPPER_HPP_
#define PLAIT_LIBTORCH_STEPPER_HPP_

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "plait/ddp.hpp"
#include "plait/libtorch/compression.hpp"
#include "plait/libtorch/gradients.hpp"
#include "plait/libtorch/profiling.hpp"
#include "plait/libtorch/step_policy.hpp"

namespace plait::libtorch::detail {

struct ReplicaOptions {
  uint64_t bucket_bytes = 0;
  std::optional<at::ScalarType> compression{};
  GradientOptions gradients{};
  std::string backend{};  // Its name or path, if it may not be found by the group's name for it.
  std::function<void()> while_waiting{};
  // Runs each call that may use the group.
  std::function<void(c10::function_ref<void()>)> around = [](c10::function_ref<void()> call) {
    call();
  };
};

// Any thread may call it. `reducer`, `gradients` and `policy` need the lock.
class Stepper {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lock = std::unique_lock<std::recursive_mutex>;

  Stepper(const Group& group, const std::vector<NamedTensor>& parameters,
          const std::vector<NamedTensor>& buffers, ReplicaOptions options)
      : options_(std::move(options)),
        device_(parameters.empty() ? at::kCPU : parameters[0].tensor.device()),
        accumulators_(parameters.size()),
        policy_(TensorsOf(parameters), options_.gradients.find_unused) {
    std::vector<ddp::Parameter> described;
    for (const NamedTensor& named : parameters) {
      described.push_back(Describe(named, device_));
      gradients_.emplace_back(gradients_.size(), named, described.back().row != 0,
                              options_.gradients);
    }
    for (const NamedTensor& named : buffers) {
      described.push_back(Describe({named.name, named.tensor.detach()}, named.tensor.device()));
    }
    if (options_.compression)
      compression_ = std::make_shared<Compression>(*options_.compression, device_);
    options_.around([&] {
      const std::string backend = options_.backend.empty() ? group.backend() : options_.backend;
      reducer_ = std::make_unique<ddp::Reducer>(
          group, std::move(described),
          ddp::Options{options_.bucket_bytes,
                       device_.is_cpu() ? nullptr : FindProvider(device_, backend).table,
                       device_.index(), options_.while_waiting, RecordInProfiler,
                       options_.gradients.as_bucket_view});
    });
    reducer_->set_hook(compression_);
    if (device_.is_cpu() && options_.gradients.as_bucket_view) LendingAllocator::Get();
  }
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  ~Stepper() {
    try {
      if (step_) Locked([&] { AbandonStep(); });
    } catch (...) {
      // Within a step, its destructor would use the group, which is gone.
      std::ignore = reducer_.release();
    }
  }

  // Before any other call. Hooks keep `owner` alive while they run, and it owns this.
  void Attach(const std::shared_ptr<Replica>& owner) {
    owner_ = owner;
    self_ = std::shared_ptr<Stepper>(owner, this);
    const Lock lock(mutex_);
    WatchParameters();
  }

  c10::Device device() const { return device_; }
  const ReplicaOptions& options() const { return options_; }
  const at::Tensor& parameter(size_t number) const { return gradients_[number].parameter(); }
  ddp::Reducer& reducer() { return *reducer_; }
  std::vector<Gradient>& gradients() { return gradients_; }
  StepPolicy& policy() { return policy_; }
  // False under no_sync.
  std::atomic<bool>& syncs() { return syncs_; }

  [[nodiscard]] Lock lock() { return Lock(mutex_); }

  // For whatever may use the group or the buckets.
  void Locked(c10::function_ref<void()> body) {
    TORCH_CHECK(getpid() == process_,
                "a forked child cannot take part in its parent's training; use the model without "
                "its wrapper");
    options_.around([&] {
      const std::lock_guard lock(mutex_);
      const at::NoGradGuard no_grad;
      body();
    });
  }

  // Steps on several threads take turns. Once this returns, any step is the current pass's.
  [[nodiscard]] Lock AwaitTurn() {
    Lock lock(mutex_);
    while (step_ && !step_->pass.IsCurrent()) {
      if (!step_->pass.IsRunning()) {
        Locked([&] { AbandonStep(); });
        break;
      }
      TORCH_CHECK(
          device_.is_cpu() || CurrentPass() == nullptr,
          "two backward passes reached the model at once, outside no_sync; on a device they "
          "must run one after the other");
      step_ended_.wait_for(lock, std::chrono::milliseconds(50));
      if (options_.while_waiting) options_.while_waiting();
    }
    return lock;
  }

  // After a forward pass that made a graph. Returns whether that can lead to a step.
  bool WatchGraph(uint64_t first_node, const Tensors& outputs) {
    const Lock lock(mutex_);
    for (const auto& [node, key] : std::exchange(leaf_hooks_, {})) node->del_post_hook(key);
    if (!WatchParameters() || !syncs_) {
      policy_.AfterLocalForward();
      return false;
    }
    const std::shared_ptr<ForwardPass> forward = policy_.AfterSyncedForward(first_node);
    for (const at::Tensor& output : outputs) {
      WatchOutput(output, forward);
      // A change in place takes a view's own node out of the graph.
      if (output.is_view()) WatchOutput(at::Tensor(output._base()), forward);
    }
    return true;
  }

  // The next four run within Locked.
  void FinishStep() {
    DroppingOnFailure([&] {
      for (Gradient& gradient : gradients_) gradient.Collect(*reducer_);
      reducer_->Finish(CurrentStreamHandle(device_));
      EndStep();
      TakeAverages();
    });
  }

  void AbandonStep() {
    if (!step_) return;
    reducer_->Abandon("its backward pass failed");
    Drop();
  }

  // No further backward pass is expected for the last forward pass.
  void EndBatch() {
    policy_.Disarm();
    joined_factor_ = 1;
  }

  bool Recover(const Group& survivors) {
    Drop();
    if (!reducer_->Recover(survivors, CurrentStreamHandle(device_))) return false;
    TakeAverages();
    return true;
  }

 private:
  // The step that is under way.
  struct Step {
    uint64_t number;
    PassIdentity pass;
  };

  // On the accumulator of each parameter.
  class ParameterHook final : public ReplicaHook, public Lender {
   public:
    ParameterHook(const Stepper& stepper, size_t number)
        : ReplicaHook(stepper.owner_), stepper_(stepper.self_), number_(number) {}

    Tensors operator()(const Tensors& outputs, const Tensors& inputs) override {
      if (const auto owner = stepper_.lock()) owner->Arrive(number_, inputs[0]);
      return outputs;
    }
    c10::DataPtr Offer(size_t bytes) override {
      c10::DataPtr lent;
      IfInStep(
          [&](Stepper& owner) { lent = owner.gradients_[number_].Offer(*owner.reducer_, bytes); });
      return lent;
    }
    void Note(size_t bytes, const void* memory) override {
      IfInStep([&](Stepper& owner) { owner.gradients_[number_].Note(bytes, memory); });
    }

   private:
    // An allocation must not wait, since its thread may have Python's lock.
    void IfInStep(c10::function_ref<void(Stepper&)> act) const {
      const std::shared_ptr<Stepper> owner = stepper_.lock();
      if (!owner || !owner->options_.gradients.as_bucket_view) return;
      const std::unique_lock lock(owner->mutex_, std::try_to_lock);
      if (lock && (owner->step_ ? owner->IsInStep() : owner->policy_.is_armed())) act(*owner);
    }

    std::weak_ptr<Stepper> stepper_;
    size_t number_;
  };

  // Lives as long as the backward pass, which drops its callbacks if it fails.
  class StepGuard {
   public:
    StepGuard(Stepper& stepper, uint64_t number) : stepper_(stepper.self_), number_(number) {}
    StepGuard(const StepGuard&) = delete;
    StepGuard& operator=(const StepGuard&) = delete;
    ~StepGuard() {
      try {
        IfCurrent([](Stepper& stepper) { stepper.AbandonStep(); });
      } catch (...) {  // NOLINT(bugprone-empty-catch): the group is gone, so nobody waits.
      }
    }

    template <typename Act>
    void IfCurrent(Act act) {
      const std::shared_ptr<Stepper> stepper = stepper_.lock();
      if (!stepper) return;
      const std::lock_guard lock(stepper->mutex_);
      if (stepper->step_ && stepper->step_->number == number_) {
        stepper->Locked([&] { act(*stepper); });
      }
    }
    // The pass may then be freed under Python's lock, where it must not wait for the stepper's.
    void Release() { stepper_.reset(); }

   private:
    std::weak_ptr<Stepper> stepper_;
    uint64_t number_;
  };

  static Tensors TensorsOf(const std::vector<NamedTensor>& named) {
    Tensors tensors;
    for (const NamedTensor& each : named) tensors.push_back(each.tensor);
    return tensors;
  }

  std::function<void()> IfAlive(std::function<void(Stepper&)> act) {
    return [weak = self_, act = std::move(act)] {
      if (const std::shared_ptr<Stepper> stepper = weak.lock()) act(*stepper);
    };
  }

  // Hooks every parameter that is not frozen, and returns whether there is one. Hooks that the
  // program adds to an accumulator later run after these.
  bool WatchParameters() {
    bool any = false;
    for (size_t i = 0; i < gradients_.size(); ++i) {
      gradients_[i].CheckUnchanged();
      if (!parameter(i).requires_grad()) continue;
      any = true;
      NodePointer accumulator = torch::autograd::impl::grad_accumulator(parameter(i));
      if (accumulator == accumulators_[i]) continue;
      const auto before = [i, node = accumulator.get()](Stepper& stepper) {
        // Distributed autograd calls an accumulator's hooks without running it.
        if (torch::autograd::get_current_node().get() == node) stepper.BeforeArrival(i);
      };
      accumulator->add_pre_hook(std::make_unique<PreHook>(IfAlive(before)));
      accumulator->add_post_hook(std::make_unique<ParameterHook>(*this, i));
      accumulators_[i] = std::move(accumulator);
    }
    return any;
  }

  // So that a rank that used no parameter at all still takes part.
  void WatchOutput(const at::Tensor& output, const std::shared_ptr<ForwardPass>& forward) {
    // Its node would run on a device's thread, and a CPU's pass is known by its own.
    if (!output.requires_grad() || (device_.is_cpu() && !output.is_cpu())) return;
    const NodePointer node = torch::autograd::impl::gradient_edge(output).function;
    const uintptr_t key = node->add_post_hook(std::make_unique<PostHook>(
        IfAlive([forward](Stepper& stepper) { stepper.AtOutput(forward); }), owner_));
    if (output.is_leaf()) leaf_hooks_.emplace_back(node, key);
  }

  void AtOutput(const std::shared_ptr<ForwardPass>& forward) {
    if (CurrentPass() == nullptr) return;
    if (CurrentPass()->exec_info_.empty()) {
      const Lock lock = AwaitTurn();
      if (!step_ && (syncs_ || policy_.is_armed())) BeginStep(forward);
    } else if (at::GradMode::is_enabled()) {
      // It is for chosen inputs, and builds a graph that may have no node of the forward pass.
      const Lock lock(mutex_);
      if (!step_) policy_.AwaitEveryParameter();
    }
  }

  void BeforeArrival(size_t number) {
    if (CurrentPass() == nullptr || getpid() != process_) return;
    const Lock lock = AwaitTurn();
    if (!step_ && policy_.Awaits(number)) BeginStep();
    if (!step_ && policy_.IsNewPass()) BeginStepIfSynced();
    if (step_) Locked([&] { gradients_[number].BeforeArrival(); });
  }

  void Arrive(size_t number, const at::Tensor& incoming) {
    if (getpid() != process_) return;
    const std::lock_guard lock(mutex_);
    gradients_[number].MarkUsed();
    // The model may be used without its wrapper, even once the group is gone.
    if (!IsInStep()) return;
    policy_.Arrive(number);
    Locked([&] { DroppingOnFailure([&] { gradients_[number].Arrive(*reducer_, incoming); }); });
  }

  bool IsInStep() const { return step_ && step_->pass.IsCurrent(); }

  void BeginStepIfSynced() {
    if (!syncs_) return;
    if (policy_.ReachesSyncedForward()) return BeginStep();
    if (CurrentPass()->reentrant_depth_ == 0) return;
    // A reentrant checkpoint's graph is made anew, and the forward pass's node is in the outer one.
    AfterPass([] {}, IfAlive([](Stepper& stepper) {
                const Lock lock = stepper.AwaitTurn();
                if (!stepper.step_ && stepper.policy_.IsNewPass()) stepper.BeginStepIfSynced();
              }));
  }

  void BeginStep(const std::shared_ptr<ForwardPass>& through = nullptr) {
    Locked([&] {
      if (!policy_.BeginStep(through)) ContinueLastStep();
      FinishAfterBackward(std::make_shared<StepGuard>(*this, ++steps_begun_));
    });
  }

  void ContinueLastStep() {
    reducer_->ContinueLastStep();
    for (Gradient& gradient : gradients_) gradient.Continue(joined_factor_);
  }

  void FinishAfterBackward(const std::shared_ptr<StepGuard>& guard) {
    AfterPass(
        [guard] {
          guard->IfCurrent([&](Stepper& stepper) {
            guard->Release();
            stepper.FinishStep();
          });
        },
        [guard] {
          guard->IfCurrent([&](Stepper& stepper) { stepper.FinishAfterBackward(guard); });
        });
    step_ = {steps_begun_, PassIdentity(device_.is_cpu())};
  }

  void EndStep() {
    step_.reset();
    policy_.EndStep();
    step_ended_.notify_all();
  }

  void TakeAverages() {
    for (Gradient& gradient : gradients_) gradient.TakeAverage(*reducer_);
    joined_factor_ = static_cast<double>(reducer_->divisor()) / reducer_->active();
    const void* const place =
        reducer_->buckets().empty() ? nullptr : reducer_->buckets()[0].data.get();
    if (std::exchange(first_bucket_, place) != place && compression_) compression_->Forget();
  }

  template <typename Body>
  void DroppingOnFailure(Body body) {
    try {
      body();
    } catch (...) {
      reducer_->Abandon("its backward pass failed");
      Drop();
      throw;
    }
  }

  // So that an optimizer cannot apply what is half averaged.
  void Drop() {
    EndStep();
    EndBatch();
    for (Gradient& gradient : gradients_) gradient.Drop();
  }

  const ReplicaOptions options_;
  const c10::Device device_;
  const pid_t process_ = getpid();
  std::weak_ptr<Replica> owner_;
  std::weak_ptr<Stepper> self_;
  std::atomic<bool> syncs_ = true;

  // Guards all that follows. It is recursive, since a hook may ask for the number of steps.
  std::recursive_mutex mutex_;
  std::condition_variable_any step_ended_;
  std::vector<Gradient> gradients_;
  std::vector<NodePointer> accumulators_;
  std::vector<std::pair<NodePointer, uintptr_t>> leaf_hooks_;
  std::shared_ptr<Compression> compression_;
  std::unique_ptr<ddp::Reducer> reducer_;
  const void* first_bucket_ = nullptr;
  StepPolicy policy_;
  std::optional<Step> step_;
  uint64_t steps_begun_ = 0;
  double joined_factor_ = 1;  // The last step's divisor, over the ranks that trained in it.
};

}  // namespace plait::libtorch::detail

#endif  // PLAIT_LIBTORCH_STEPPER_HPP_
