// Drives a ddp::Reducer from autograd's hooks, so that a backward pass becomes a step.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "backward_pass.h"
#include "compression.h"
#include "gradient.h"
#include "plait/mutex.hpp"
#include "step_policy.h"

namespace plait::libtorch::detail {

struct PLAIT_THREAD_SAFETY(capability("mutex")) RecursiveMutex : std::recursive_mutex {
  void AssertHeld() const PLAIT_THREAD_SAFETY(assert_capability()) {}
};

struct PLAIT_THREAD_SAFETY(scoped_lockable) RecursiveLock : std::unique_lock<std::recursive_mutex> {
  explicit RecursiveLock(RecursiveMutex& mutex) PLAIT_ACQUIRES(mutex) : unique_lock(mutex) {}
  ~RecursiveLock() PLAIT_RELEASES() {}  // NOLINT(modernize-use-equals-default): it needs a body.
};

// The public fields are shared with the Replica that owns it.
class AutogradReducer {
 public:
  AutogradReducer(const Group& group, const std::vector<NamedTensor>& named_parameters,
                  const std::vector<NamedTensor>& buffers, ReplicaOptions chosen);
  ~AutogradReducer();
  // Before any other call. Hooks keep `owner` alive while they run.
  void Attach(const std::shared_ptr<Replica>& owner);

  // Runs `body`, which may use the group or the buckets, under `mutex` and with autograd off.
  void Locked(c10::function_ref<void()> body);
  // Waits until no step of another backward pass is in progress.
  void AwaitOtherSteps(RecursiveLock& lock) PLAIT_REQUIRES(mutex);
  // After a forward pass that made a graph. Returns whether that can lead to a step.
  bool HookGraph(uint64_t first_node, const Tensors& outputs);

  // These run within Locked.
  void FinishStep() PLAIT_REQUIRES(mutex);
  void AbandonStep() PLAIT_REQUIRES(mutex);
  bool Recover(const Group& survivors) PLAIT_REQUIRES(mutex);
  void Regroup(const Group& group, int32_t root) PLAIT_REQUIRES(mutex);
  // No further backward pass is expected for the last forward pass.
  void EndBatch() PLAIT_REQUIRES(mutex);

  const ReplicaOptions options;
  const Tensors parameters;
  const c10::Device device;
  std::atomic<bool> require_backward_grad_sync = true;
  RecursiveMutex mutex;  // Recursive, since a communication hook may ask for the number of steps.
  std::unique_ptr<ddp::Reducer> reducer PLAIT_GUARDED_BY(mutex);
  std::vector<Gradient> gradients PLAIT_GUARDED_BY(mutex);
  StepPolicy policy PLAIT_GUARDED_BY(mutex);

 private:
  class ParameterHook;
  class StepGuard;

  std::function<void()> IfAlive(std::function<void(AutogradReducer&)> hook);
  bool HookParameters() PLAIT_REQUIRES(mutex);
  void HookOutput(const at::Tensor& output, const std::shared_ptr<ForwardPass>& forward)
      PLAIT_REQUIRES(mutex);
  void OnOutputReached(const std::shared_ptr<ForwardPass>& forward);
  void BeforeAccumulate(size_t index);
  void AfterAccumulate(size_t index, const at::Tensor& incoming);
  void BeginStepIfSynced() PLAIT_REQUIRES(mutex);
  void BeginStep(const std::shared_ptr<ForwardPass>& through = nullptr);
  void FinishAfterBackward(const std::shared_ptr<StepGuard>& guard) PLAIT_REQUIRES(mutex);
  void EndStep() PLAIT_REQUIRES(mutex);
  void CopyBucketsToGrads() PLAIT_REQUIRES(mutex);
  void ReleaseBuckets() PLAIT_REQUIRES(mutex);
  void FailStep() PLAIT_REQUIRES(mutex);
  void DiscardGradients() PLAIT_REQUIRES(mutex);

  const pid_t process_ = getpid();
  std::weak_ptr<Replica> owner_;
  std::weak_ptr<AutogradReducer> self_;
  std::shared_ptr<CompressionHook> compression_;
  std::condition_variable_any step_ended_;
  std::vector<NodePointer> accumulators_ PLAIT_GUARDED_BY(mutex);
  std::vector<std::pair<NodePointer, uintptr_t>> leaf_hooks_ PLAIT_GUARDED_BY(mutex);
  const void* first_bucket_ PLAIT_GUARDED_BY(mutex) = nullptr;
  std::optional<PassIdentity> step_ PLAIT_GUARDED_BY(mutex);  // The pass of the step in progress.
  uint64_t steps_begun_ PLAIT_GUARDED_BY(mutex) = 0;
  // The last step's divisor, over the number of ranks that had not joined.
  double joined_factor_ PLAIT_GUARDED_BY(mutex) = 1;
};

}  // namespace plait::libtorch::detail
