// Data-parallel training of a torch::nn::Module. docs/ddp.md explains it, and docs/installing.md
// how to build with it. Failures of the group throw plait::Error, also out of backward().
#ifndef PLAIT_LIBTORCH_DDP_HPP_
#define PLAIT_LIBTORCH_DDP_HPP_

#include <torch/nn/module.h>

#include <ranges>
#include <tuple>
#include <utility>

#include "plait/libtorch/replica.hpp"

namespace plait::libtorch {

struct Options {
  bool broadcast_buffers = true;
  uint64_t bucket_bytes = 0;                    // As in ddp::Options.
  std::optional<at::ScalarType> compression{};  // at::kBFloat16 or at::kHalf.
  // Faster: each gradient becomes a view of its bucket, which the next step overwrites.
  bool gradient_as_bucket_view = false;
};

namespace detail {

// Finds the tensors in ranges, tuples and optionals.
template <typename Value>
void CollectTensors(const Value& value, Tensors& tensors) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    if (value.defined()) tensors.push_back(value);
  } else if constexpr (std::ranges::range<Value>) {
    for (const auto& each : value) CollectTensors(each, tensors);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](const auto&... each) { (CollectTensors(each, tensors), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) CollectTensors(*value, tensors);
  }
}

std::shared_ptr<Replica> Replicate(const torch::nn::Module& model, const Group& group,
                                   const Options& options);
std::optional<Tensors> CatchUp(Replica& replica, const Group& group, bool is_newcomer,
                               const Tensors& buffers, const Tensors& state);

}  // namespace detail

// `Holder` is a ModuleHolder, such as torch::nn::Sequential, or a shared_ptr to a module.
template <typename Holder>
class DistributedDataParallel {
 public:
  // Within its scope, gradients accumulate on this rank and are not averaged.
  class NoSync {
   public:
    explicit NoSync(DistributedDataParallel& model)
        : syncs_(model.replica_->require_backward_grad_sync()), before_(syncs_.exchange(false)) {}
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync() { syncs_ = before_; }

   private:
    std::atomic<bool>& syncs_;
    bool before_;
  };

  // A collective. Every rank then has rank 0's model. `group` must outlive every call.
  DistributedDataParallel(Holder module, const Group& group, const Options& options = {})
      : module_(std::move(module)),
        broadcasts_buffers_(options.broadcast_buffers),
        replica_(detail::Replicate(*module_, group, options)) {}

  // For a process that will join a running job. It involves no other rank, so make it before
  // Group::Join. It cannot train until Regroup has succeeded.
  static DistributedDataParallel Newcomer(Holder module, const Options& options = {}) {
    auto alone = std::make_shared<Group>(Group::Create({.rank = 0, .size = 1}));
    DistributedDataParallel made(std::move(module), *alone, options);
    made.alone_ = std::move(alone);
    return made;
  }

  Holder& module() { return module_; }
  [[nodiscard]] NoSync no_sync() { return NoSync(*this); }

  // The backward pass from its result leaves every rank with the averaged gradients.
  template <typename... Inputs>
  auto forward(Inputs&&... inputs) {
    TORCH_CHECK(!alone_, "a newcomer does not have the job's weights yet; call Regroup first");
    const uint64_t first_node = replica_->BeforeForward(Buffers());
    auto result = module_->forward(std::forward<Inputs>(inputs)...);
    std::vector<at::Tensor> outputs;
    detail::CollectTensors(result, outputs);
    replica_->AfterForward(first_node, outputs);
    return result;
  }

  // Every rank calls this when it has no batches left. `step` runs after each further step of the
  // others, so that this rank's optimizer can keep up. All end with the model that trained last.
  void Join(const std::function<void()>& step = {}) {
    replica_->Join([this] { return Buffers(); }, step);
  }

  // As in ddp::Reducer. If it returns true, the optimizer has yet to apply that step.
  bool Recover(const Group& survivors) { return replica_->Recover(survivors); }
  // Instead of Recover, every rank calls this on each group that Shrink, Admit or Join gives it.
  // A newcomer, or a survivor that missed the end of a step, takes the parameters, buffers and
  // steps of a rank that is furthest on, and returns that rank's `state`, such as its optimizer's.
  // A newcomer whose model differs gets PLAIT_ERROR_MISMATCH, and should destroy the group.
  std::optional<std::vector<at::Tensor>> Regroup(const Group& group,
                                                 const std::vector<at::Tensor>& state = {}) {
    auto newer = detail::CatchUp(*replica_, group, alone_ != nullptr, module_->buffers(), state);
    alone_.reset();
    return newer;
  }
  void set_hook(std::shared_ptr<ddp::Hook> hook) { replica_->SetHook(std::move(hook)); }
  void set_uneven(ddp::Uneven uneven) { replica_->SetUneven(uneven); }
  uint64_t steps() const { return replica_->steps(); }
  ddp::Timings timings() const { return replica_->timings(); }

 private:
  std::vector<at::Tensor> Buffers() const {
    return broadcasts_buffers_ ? module_->buffers() : std::vector<at::Tensor>();
  }

  Holder module_;
  bool broadcasts_buffers_;
  std::shared_ptr<Group> alone_;  // A newcomer's group of one, until it has the job's state.
  std::shared_ptr<detail::Replica> replica_;
};

}  // namespace plait::libtorch

#endif  // PLAIT_LIBTORCH_DDP_HPP_
