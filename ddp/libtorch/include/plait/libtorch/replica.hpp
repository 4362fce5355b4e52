// One rank's copy of a model, under both the C++ and the Python DistributedDataParallel. Not for
// direct use: see plait/libtorch/ddp.hpp.
#ifndef PLAIT_LIBTORCH_REPLICA_HPP_
#define PLAIT_LIBTORCH_REPLICA_HPP_

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function_hook.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/ddp.hpp"

namespace plait::libtorch {

// A bucket as one flat tensor, for a ddp::Hook. Complex gradients are pairs of floats.
at::Tensor TensorOf(const ddp::Bucket& bucket, c10::Device device);

namespace detail {

class AutogradReducer;
using Tensors = std::vector<at::Tensor>;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool has_sparse_gradient = false;
};

struct ReplicaOptions {
  uint64_t bucket_bytes = 0;
  std::optional<at::ScalarType> compression{};
  bool gradient_as_bucket_view = false;
  bool find_unused_parameters = false;
  std::string backend{};  // A name or path to find the memory provider by. Default: the group's.
  std::function<void()> while_waiting{};
  // Wraps each call that may use the group.
  std::function<void(c10::function_ref<void()>)> around = [](auto call) { call(); };
  ddp::BeforeFollowing before_following{};
};

// Thread-safe.
class Replica {
 public:
  // A collective.
  static std::shared_ptr<Replica> Make(const Group& group,
                                       const std::vector<NamedTensor>& parameters,
                                       const std::vector<NamedTensor>& buffers,
                                       ReplicaOptions options);
  ~Replica();

  uint64_t index() const { return index_; }  // Among this process's replicas, oldest first.
  c10::Device device() const;
  const Tensors& parameters() const;
  uint64_t steps() const;
  ddp::Timings timings() const;
  std::atomic<bool>& require_backward_grad_sync();  // False under no_sync.
  // As in PyTorch, buffers are broadcast before the first forward pass, and after each that can
  // lead to a step. So the ranks may evaluate, or accumulate, different numbers of batches.
  std::atomic<bool>& require_forward_param_sync() { return require_forward_param_sync_; }
  void SetHook(std::shared_ptr<ddp::Hook> hook);
  void SetUneven(ddp::Uneven uneven);
  void SetRoot(ddp::Root root);

  void BroadcastParametersAnd(Tensors buffers);
  // Returns the sequence number of the first autograd node that the forward pass will make.
  uint64_t BeforeForward(const Tensors& buffers);
  void AfterForward(uint64_t first_node, const Tensors& outputs);
  // Makes the next backward pass a step, even if its forward pass was under no_sync.
  void PrepareForBackward();
  // Shadows the other ranks' broadcasts and steps until all have joined, or `most_turns` are done.
  // `step` runs after each step, with that step's gradients in place of this rank's own. Returns
  // the number of steps.
  uint64_t Join(const std::function<Tensors()>& buffers, const std::function<void()>& step,
                uint64_t most_turns = UINT64_MAX);
  // A step on gradients that are not in `.grad`, as distributed autograd's are. It does nothing if
  // the last forward pass was under no_sync.
  void Average(const std::function<at::Tensor&(const at::Tensor& parameter)>& gradient_of);
  // Throws if the host does not wait for the steps, and so cannot know which were whole.
  void RequireRecoverable() const;
  bool Recover(const Group& survivors);
  // As in ddp::Reducer. By the next forward pass, all ranks must have the same parameters.
  void Regroup(const Group& group, int32_t root);

 private:
  explicit Replica(std::unique_ptr<AutogradReducer> autograd);

  const uint64_t index_;
  const std::unique_ptr<AutogradReducer> autograd_;
  std::atomic<bool> require_forward_param_sync_ = true;
  std::atomic<bool> last_forward_syncs_ = false;
  std::atomic<bool> throws_on_uneven_ = false;
  std::atomic<bool> has_recovered_ = false;  // Since the last forward pass.
};

// The base of a replica's autograd hooks, by which distributed autograd finds it in a graph.
struct ReplicaHook : torch::autograd::FunctionPostHook {
  explicit ReplicaHook(std::weak_ptr<Replica> owner) : replica(std::move(owner)) {}
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const final;

  std::weak_ptr<Replica> replica;
};

}  // namespace detail
}  // namespace plait::libtorch

#endif  // PLAIT_LIBTORCH_REPLICA_HPP_
