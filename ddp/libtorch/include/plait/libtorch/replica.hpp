// One rank's copy of a model. The C++ wrapper and the Python one are both thin layers over this.
// Not for direct use: see plait/libtorch/ddp.hpp.
#ifndef PLAIT_LIBTORCH_REPLICA_HPP_
#define PLAIT_LIBTORCH_REPLICA_HPP_

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "plait/libtorch/stepper.hpp"

namespace plait::libtorch::detail {

class Replica {
 public:
  using Tensors = std::vector<at::Tensor>;

  // A collective.
  static std::shared_ptr<Replica> Make(const Group& group,
                                       const std::vector<NamedTensor>& parameters,
                                       const std::vector<NamedTensor>& buffers,
                                       ReplicaOptions options) {
    std::shared_ptr<Replica> made(new Replica(group, parameters, buffers, std::move(options)));
    made->stepper_.Attach(made);
    return made;
  }

  // In the order of construction.
  uint64_t number() const { return number_; }
  c10::Device device() const { return stepper_.device(); }
  // For a hook, which runs under the lock. The parameters never change.
  const at::Tensor& parameter(size_t number) const { return stepper_.parameter(number); }

  // Gives `use` the reducer, for calls that involve no other rank.
  template <typename Use>
  auto WithReducer(Use use) {
    const auto lock = stepper_.lock();
    return use(stepper_.reducer());
  }

  void SetHook(std::shared_ptr<ddp::Hook> hook) {
    TORCH_CHECK_VALUE(!stepper_.options().compression,
                      "a model that compresses its gradients takes no other hook");
    stepper_.Locked([&] { stepper_.reducer().set_hook(std::move(hook)); });
  }

  void SetUneven(ddp::Uneven uneven) {
    const auto lock = stepper_.AwaitTurn();
    stepper_.reducer().set_uneven(uneven);
    // Ranks that were stopped at different points must begin alike.
    if (uneven == ddp::Uneven::kThrow || uneven_ == ddp::Uneven::kThrow) buffers_are_due_ = true;
    uneven_ = uneven;
  }

  // The parameters, and `buffers`.
  void BroadcastState(Tensors buffers) {
    for (const Gradient& gradient : stepper_.gradients()) buffers.push_back(gradient.parameter());
    stepper_.Locked([&] { Broadcast(stepper_.reducer(), buffers, device()); });
  }

  // As in PyTorch, buffers follow rank 0 first of all, and after each forward pass that can lead to
  // a step. So the ranks may evaluate, or accumulate, different numbers of batches.
  bool buffers_are_due() const { return buffers_are_due_; }
  void set_buffers_are_due(bool due) { buffers_are_due_ = due; }

  void BeforeForward(const Tensors& buffers) {
    // Checkpointing runs it again.
    if (CurrentPass() != nullptr) return;
    const auto lock = stepper_.AwaitTurn();
    if (std::exchange(has_recovered_, false))
      stepper_.Locked([&] { stepper_.reducer().Vouch(Checksum()); });
    // With kThrow, the roll call must come before the model's own collectives.
    if (!buffers_are_due_ || (buffers.empty() && uneven_ != ddp::Uneven::kThrow)) return;
    // Already now, so that forward passes on several threads broadcast once on every rank.
    buffers_are_due_ = false;
    stepper_.Locked([&] { Broadcast(stepper_.reducer(), buffers, device()); });
  }

  // False under no_sync.
  std::atomic<bool>& syncs() { return stepper_.syncs(); }

  // `first_node` is autograd's sequence number from before the pass.
  void AfterForward(uint64_t first_node, const Tensors& outputs) {
    buffers_are_due_ = at::GradMode::is_enabled() && syncs();
    if (at::GradMode::is_enabled()) last_syncs_ = stepper_.WatchGraph(first_node, outputs);
  }

  // The next backward pass is a step, even if its forward pass was under no_sync.
  void ExpectStep() {
    const auto lock = stepper_.lock();
    stepper_.policy().Arm();
  }

  // Follows the others until all have joined, or for `most_turns` broadcasts and steps. `step` runs
  // after each step, with its gradients. This rank's own gradients are back in the end. Returns the
  // number of steps.
  uint64_t Join(const std::function<Tensors()>& buffers, const std::function<void()>& step,
                uint64_t most_turns = UINT64_MAX) {
    std::optional<SetAside> own;
    uint64_t steps = 0;
    for (ddp::Turn turn{}; turn != ddp::Turn::kEnd && most_turns-- != 0;) {
      stepper_.Locked([&] {
        stepper_.AbandonStep();
        turn = stepper_.reducer().Join();
      });
      try {
        const Tensors now = turn == ddp::Turn::kFinish ? Tensors() : buffers();
        if (turn == ddp::Turn::kEnd) EndJoin(now);
        if (turn == ddp::Turn::kBroadcast)
          stepper_.Locked([&] { Broadcast(stepper_.reducer(), now, device()); });
        if (turn != ddp::Turn::kFinish) continue;
        stepper_.Locked([&] {
          if (!own) own.emplace(stepper_.gradients());
          for (const Gradient& gradient : stepper_.gradients()) gradient.grad().reset();
          stepper_.FinishStep();
        });
      } catch (...) {
        stepper_.Locked([&] { stepper_.reducer().Abandon("it failed while it was joined"); });
        throw;
      }
      ++steps;
      if (step) step();
    }
    return steps;
  }

  // For distributed autograd, which keeps gradients apart from their parameters. `place` gives each
  // one's. It is a step unless the last forward pass was under no_sync.
  void Average(const std::function<at::Tensor&(const at::Tensor& parameter)>& place) {
    if (!last_syncs_) return;
    stepper_.Locked([&] {
      stepper_.EndBatch();
      const SetAside own(stepper_.gradients());
      for (Gradient& gradient : stepper_.gradients()) {
        const at::Tensor& local = place(gradient.parameter());
        if (!local.defined()) continue;
        // The average is written into it, and other gradients may share its memory.
        gradient.grad() = stepper_.options().gradients.as_bucket_view ? local : local.clone();
        gradient.MarkUsed();
      }
      stepper_.FinishStep();
      for (const Gradient& gradient : stepper_.gradients())
        place(gradient.parameter()) = gradient.grad();
    });
  }

  bool Recover(const Group& survivors) {
    bool is_whole = false;
    stepper_.Locked([&] {
      buffers_are_due_ = true;
      is_whole = stepper_.Recover(survivors);
      has_recovered_ = true;
    });
    return is_whole;
  }

 private:
  // While it lives, the parameters are without their own gradients.
  class SetAside {
   public:
    explicit SetAside(std::vector<Gradient>& gradients) : gradients_(gradients) {
      for (Gradient& gradient : gradients_) own_.push_back(gradient.SetAside());
    }
    SetAside(const SetAside&) = delete;
    SetAside& operator=(const SetAside&) = delete;
    ~SetAside() {
      for (size_t i = 0; i < own_.size(); ++i) gradients_[i].grad() = std::move(own_[i]);
    }

   private:
    std::vector<Gradient>& gradients_;
    Tensors own_;
  };

  Replica(const Group& group, const std::vector<NamedTensor>& parameters,
          const std::vector<NamedTensor>& buffers, ReplicaOptions options)
      : stepper_(group, parameters, buffers, std::move(options)) {}

  uint64_t Checksum() {
    uint64_t sum = 0;
    for (const Gradient& gradient : stepper_.gradients()) {
      const at::Tensor bytes =
          gradient.parameter().detach().cpu().contiguous().view(-1).view(at::kByte);
      sum = 31 * sum + bytes.sum(at::kLong).item<int64_t>();
    }
    return sum;
  }

  void EndJoin(const Tensors& buffers) {
    BroadcastState(buffers);
    // Ranks that ended at different points must go on alike.
    const auto lock = stepper_.lock();
    buffers_are_due_ = true;
    stepper_.EndBatch();
  }

  static inline std::atomic<uint64_t> constructed = 0;
  const uint64_t number_ = constructed++;
  Stepper stepper_;
  std::atomic<bool> buffers_are_due_ = true;
  std::atomic<bool> last_syncs_ = false;
  ddp::Uneven uneven_ = ddp::Uneven::kDivideBySize;  // Guarded by the stepper's lock.
  bool has_recovered_ = false;                       // Guarded by the stepper's lock.
};

}  // namespace plait::libtorch::detail

#endif  // PLAIT_LIBTORCH_REPLICA_HPP_
