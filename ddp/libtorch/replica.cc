#include "plait/libtorch/replica.hpp"

#include <ATen/SequenceNumber.h>

#include <cstring>
#include <span>
#include <utility>

#include "autograd_reducer.h"
#include "tensors.h"

namespace plait::libtorch::detail {
namespace {

std::atomic<uint64_t> replicas_made = 0;

// Takes the parameters' gradients away for its scope, and then puts them back.
class SavedGradients {
 public:
  explicit SavedGradients(std::vector<Gradient>& gradients) : gradients_(gradients) {
    for (Gradient& gradient : gradients_) saved_.push_back(gradient.TakeGrad());
  }
  SavedGradients(const SavedGradients&) = delete;
  SavedGradients& operator=(const SavedGradients&) = delete;
  ~SavedGradients() {
    for (size_t i = 0; i < saved_.size(); ++i) gradients_[i].grad() = std::move(saved_[i]);
  }

 private:
  std::vector<Gradient>& gradients_;
  Tensors saved_;
};

// Leaves the tensors' versions alone, so that a graph that has saved one of them stays valid.
void BroadcastTensors(AutogradReducer& autograd, const Tensors& tensors) {
  autograd.Locked([&]() PLAIT_REQUIRES(autograd.mutex) {
    Tensors dense;
    std::vector<std::span<std::byte>> bytes;
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor& each = dense.emplace_back(
          IsDense(tensor) && tensor.device() == autograd.device
              ? tensor
              : at::empty(tensor.sizes(), tensor.options().device(autograd.device)).copy_(tensor));
      bytes.emplace_back(static_cast<std::byte*>(each.mutable_data_ptr()), each.nbytes());
    }
    autograd.reducer->Broadcast(bytes, CurrentStreamHandle(autograd.device));
    for (size_t i = 0; i < tensors.size(); ++i) {
      // Copied back only if it differs, since an expanded tensor cannot be written.
      if (dense[i].is_same(tensors[i]) || dense[i].to(tensors[i].device()).equal(tensors[i]))
        continue;
      tensors[i].variable_data().copy_(dense[i]);
    }
  });
}

uint64_t Checksum(const Tensors& parameters) {
  uint64_t sum = 0;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor flat = parameter.detach().cpu().contiguous();
    const auto* const bytes = static_cast<const std::byte*>(flat.const_data_ptr());
    const size_t size = flat.nbytes();
    size_t at = 0;
    for (uint64_t word = 0; at + sizeof(word) <= size; at += sizeof(word)) {
      std::memcpy(&word, bytes + at, sizeof(word));
      sum = 31 * sum + word;
    }
    for (; at < size; ++at) sum = 31 * sum + std::to_integer<uint64_t>(bytes[at]);
  }
  return sum;
}

}  // namespace

std::shared_ptr<Replica> Replica::Make(const Group& group,
                                       const std::vector<NamedTensor>& parameters,
                                       const std::vector<NamedTensor>& buffers,
                                       ReplicaOptions options) {
  auto autograd = std::make_unique<AutogradReducer>(group, parameters, buffers, std::move(options));
  std::shared_ptr<Replica> made(new Replica(std::move(autograd)));
  made->autograd_->Attach(made);
  return made;
}

Replica::Replica(std::unique_ptr<AutogradReducer> autograd)
    : index_(replicas_made++), autograd_(std::move(autograd)) {}
Replica::~Replica() = default;

c10::Device Replica::device() const { return autograd_->device; }
const Tensors& Replica::parameters() const { return autograd_->parameters; }

uint64_t Replica::steps() const {
  const RecursiveLock lock(autograd_->mutex);
  return autograd_->reducer->steps();
}

ddp::Timings Replica::timings() const {
  const RecursiveLock lock(autograd_->mutex);
  return autograd_->reducer->timings();
}

std::atomic<bool>& Replica::require_backward_grad_sync() {
  return autograd_->require_backward_grad_sync;
}

void Replica::SetHook(std::shared_ptr<ddp::Hook> hook) {
  TORCH_CHECK_VALUE(!autograd_->options.compression,
                    "a model that compresses its gradients takes no other hook");
  autograd_->Locked(
      [&]() PLAIT_REQUIRES(autograd_->mutex) { autograd_->reducer->set_hook(std::move(hook)); });
}

void Replica::SetUneven(ddp::Uneven uneven) {
  RecursiveLock lock(autograd_->mutex);
  autograd_->AwaitOtherSteps(lock);
  autograd_->reducer->set_uneven(uneven);
  // kThrow stops the ranks at different points, and all must begin again in the same state.
  const bool throws = uneven == ddp::Uneven::kThrow;
  if (throws_on_uneven_.exchange(throws) || throws) require_forward_param_sync_ = true;
}

void Replica::SetRoot(ddp::Root root) {
  const RecursiveLock lock(autograd_->mutex);
  autograd_->reducer->set_root(root);
}

void Replica::BroadcastParametersAnd(Tensors buffers) {
  buffers.insert(buffers.end(), parameters().begin(), parameters().end());
  BroadcastTensors(*autograd_, buffers);
}

uint64_t Replica::BeforeForward(const Tensors& buffers) {
  // Within a backward pass, this is checkpointing that runs the forward pass again.
  if (CurrentPass() != nullptr) return at::sequence_number::peek();
  RecursiveLock lock(autograd_->mutex);
  autograd_->AwaitOtherSteps(lock);
  if (has_recovered_.exchange(false)) {
    autograd_->Locked([&]() PLAIT_REQUIRES(autograd_->mutex) {
      autograd_->reducer->Vouch(Checksum(parameters()));
    });
  }
  // kThrow needs the broadcast's handshake even without buffers, before the model's own
  // collectives. The flag is cleared now so that forward passes on several threads broadcast once.
  if ((!buffers.empty() || throws_on_uneven_) && require_forward_param_sync_.exchange(false)) {
    BroadcastTensors(*autograd_, buffers);
  }
  return at::sequence_number::peek();
}

void Replica::AfterForward(uint64_t first_node, const Tensors& outputs) {
  require_forward_param_sync_ = at::GradMode::is_enabled() && require_backward_grad_sync();
  if (at::GradMode::is_enabled()) last_forward_syncs_ = autograd_->HookGraph(first_node, outputs);
}

void Replica::PrepareForBackward() {
  const RecursiveLock lock(autograd_->mutex);
  autograd_->policy.ExpectStep();
}

uint64_t Replica::Join(const std::function<Tensors()>& buffers, const std::function<void()>& step,
                       uint64_t most_turns) {
  AutogradReducer& autograd = *autograd_;
  std::optional<SavedGradients> saved;
  uint64_t steps = 0;
  for (ddp::Turn turn{}; turn != ddp::Turn::kEnd && most_turns-- != 0;) {
    autograd.Locked([&]() PLAIT_REQUIRES(autograd.mutex) {
      autograd.AbandonStep();
      turn = autograd.reducer->Join();
    });
    try {
      if (turn == ddp::Turn::kBroadcast) BroadcastTensors(autograd, buffers());
      if (turn == ddp::Turn::kEnd) {
        BroadcastParametersAnd(buffers());
        // The ranks ended at different points, and must go on in the same state.
        const RecursiveLock lock(autograd.mutex);
        require_forward_param_sync_ = true;
        autograd.EndBatch();
      }
      if (turn != ddp::Turn::kFinish) continue;
      autograd.Locked([&]() PLAIT_REQUIRES(autograd.mutex) {
        if (!saved) saved.emplace(autograd.gradients);
        for (const Gradient& gradient : autograd.gradients) gradient.grad().reset();
        autograd.FinishStep();
      });
    } catch (...) {
      autograd.Locked([&]() PLAIT_REQUIRES(autograd.mutex) {
        autograd.reducer->Abandon("it failed while it was joined");
      });
      throw;
    }
    ++steps;
    if (step) step();
  }
  return steps;
}

void Replica::Average(const std::function<at::Tensor&(const at::Tensor&)>& gradient_of) {
  if (!last_forward_syncs_) return;
  autograd_->Locked([&]() PLAIT_REQUIRES(autograd_->mutex) {
    autograd_->EndBatch();
    const SavedGradients saved(autograd_->gradients);
    for (Gradient& gradient : autograd_->gradients) {
      const at::Tensor& local = gradient_of(gradient.parameter());
      if (!local.defined()) continue;
      // Cloned if the average will be written into it, since other gradients may share its memory.
      gradient.grad() = autograd_->options.gradient_as_bucket_view ? local : local.clone();
      gradient.MarkUsed();
    }
    autograd_->FinishStep();
    for (const Gradient& each : autograd_->gradients) gradient_of(each.parameter()) = each.grad();
  });
}

void Replica::RequireRecoverable() const {
  TORCH_CHECK(!autograd_->options.before_following,
              "to recover on this device, each backward pass must wait for its gradients; set "
              "TORCH_NCCL_ASYNC_ERROR_HANDLING=2 before the process group is made");
}

bool Replica::Recover(const Group& survivors) {
  bool has_gradients = false;
  autograd_->Locked([&]() PLAIT_REQUIRES(autograd_->mutex) {
    require_forward_param_sync_ = true;
    has_gradients = autograd_->Recover(survivors);
    has_recovered_ = true;
  });
  return has_gradients;
}

void Replica::Regroup(const Group& group, int32_t root) {
  autograd_->Locked([&]() PLAIT_REQUIRES(autograd_->mutex) {
    require_forward_param_sync_ = true;
    autograd_->Regroup(group, root);
    has_recovered_ = true;
  });
}

}  // namespace plait::libtorch::detail
