#include "backward_pass.h"

#include <torch/csrc/autograd/engine.h>

#include <cstddef>
#include <utility>

namespace plait::libtorch::detail {
namespace {

[[noreturn]] void RefuseCompiledAutograd() {
  C10_THROW_ERROR(
      NotImplementedError,
      "Plait's DistributedDataParallel does not work under compiled autograd; turn that "
      "off, or use PyTorch's DistributedDataParallel on the same group");
}

struct PreHook final : torch::autograd::FunctionPreHook {
  explicit PreHook(std::function<void()> hook) : run(std::move(hook)) {}
  Tensors operator()(const Tensors& inputs) override {
    run();
    return inputs;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    RefuseCompiledAutograd();
  }

  std::function<void()> run;
};

struct PostHook final : ReplicaHook {
  PostHook(std::function<void()> hook, std::weak_ptr<Replica> owner)
      : ReplicaHook(std::move(owner)), run(std::move(hook)) {}
  Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
    run();
    return outputs;
  }

  std::function<void()> run;
};

}  // namespace

void ReplicaHook::compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const {
  RefuseCompiledAutograd();
}

// PyTorch exports only a pointer to one member, but the roots and the nesting depth are needed too.
const torch::autograd::GraphTask* CurrentPass() {
  using torch::autograd::GraphTask;
  const void* const member = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (member == nullptr) return nullptr;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  constexpr size_t kOffset = offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  return reinterpret_cast<const GraphTask*>(static_cast<const std::byte*>(member) - kOffset);
}

void AddPreHook(torch::autograd::Node& node, std::function<void()> hook) {
  node.add_pre_hook(std::make_unique<PreHook>(std::move(hook)));
}

uintptr_t AddPostHook(torch::autograd::Node& node, std::function<void()> hook,
                      std::weak_ptr<Replica> owner) {
  return node.add_post_hook(std::make_unique<PostHook>(std::move(hook), std::move(owner)));
}

void AfterPass(std::function<void()> if_outermost, std::function<void()> in_outer) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [if_outermost = std::move(if_outermost), in_outer = std::move(in_outer)] {
        const NodePointer outer = torch::autograd::get_current_node();
        if (!outer) return if_outermost();
        AddPostHook(*outer, [once = in_outer]() mutable {
          if (once) std::exchange(once, nullptr)();
        });
      });
}

bool PassIdentity::IsCurrent() const {
  // The engine moves a pass that is nested deeper than this to a thread of its pool.
  constexpr int kMaxDepthOnOneThread = 60;
  const torch::autograd::GraphTask* const current = CurrentPass();
  if (current == nullptr) return false;
  if (current->id_ == id_ || current->reentrant_depth_ > kMaxDepthOnOneThread) return true;
  return (is_nested_ || current->reentrant_depth_ > 0) &&
         (!on_cpu_ || thread_ == std::this_thread::get_id());
}

bool PassIdentity::HasFailed() const {
  if (on_cpu_) return thread_ == std::this_thread::get_id();
  const auto task = task_.lock();
  return !task || task->has_error_;
}

}  // namespace plait::libtorch::detail
