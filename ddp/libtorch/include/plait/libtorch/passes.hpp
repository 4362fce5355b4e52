// Autograd's forward and backward passes, as a replica sees them. Not for direct use: see
// plait/libtorch/ddp.hpp.
#ifndef PLAIT_LIBTORCH_PASSES_HPP_
#define PLAIT_LIBTORCH_PASSES_HPP_

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

namespace plait::libtorch::detail {

using NodePointer = decltype(torch::autograd::Edge::function);

// The backward pass that this thread is running, or null. PyTorch exports a pointer to one of its
// members, and nothing that gives its roots or tells whether it is nested.
inline const torch::autograd::GraphTask* CurrentPass() {
  using torch::autograd::GraphTask;
  const void* const member = torch::autograd::get_current_graph_task_nodes_in_graph();
  if (member == nullptr) return nullptr;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  constexpr size_t kOffset = offsetof(GraphTask, nodes_in_graph_);
#pragma GCC diagnostic pop
  return reinterpret_cast<const GraphTask*>(static_cast<const std::byte*>(member) - kOffset);
}

[[noreturn]] inline void RefuseCompiledAutograd() {
  C10_THROW_ERROR(
      NotImplementedError,
      "Plait's DistributedDataParallel does not work under compiled autograd; turn that "
      "off, or use PyTorch's DistributedDataParallel on the same group");
}

class Replica;

struct ReplicaHook : torch::autograd::FunctionPostHook {
  explicit ReplicaHook(std::weak_ptr<Replica> owner) : replica(std::move(owner)) {}
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const final {
    RefuseCompiledAutograd();
  }

  std::weak_ptr<Replica> replica;
};

struct PostHook final : ReplicaHook {
  explicit PostHook(std::function<void()> act, std::weak_ptr<Replica> owner = {})
      : ReplicaHook(std::move(owner)), action(std::move(act)) {}
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& /*inputs*/) override {
    action();
    return outputs;
  }

  std::function<void()> action;
};

struct PreHook final : torch::autograd::FunctionPreHook {
  explicit PreHook(std::function<void()> act) : action(std::move(act)) {}
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& inputs) override {
    action();
    return inputs;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {
    RefuseCompiledAutograd();
  }

  std::function<void()> action;
};

// Once the current backward pass has succeeded, runs `if_outermost`. But if it ran within a node of
// another pass, as a reentrant checkpoint's does, `in_outer` runs in that pass, after the node.
inline void AfterPass(std::function<void()> if_outermost, std::function<void()> in_outer) {
  torch::autograd::Engine::get_default_engine().queue_callback(
      [if_outermost = std::move(if_outermost), in_outer = std::move(in_outer)] {
        const NodePointer outer = torch::autograd::get_current_node();
        if (!outer) return if_outermost();
        outer->add_post_hook(std::make_unique<PostHook>([once = in_outer]() mutable {
          if (once) std::exchange(once, nullptr)();
        }));
      });
}

// A backward pass, with the passes that are nested in it. On the CPU the thread that began a pass
// runs all of it. A device has one thread for every pass.
class PassIdentity {
 public:
  // Of the current one.
  explicit PassIdentity(bool on_cpu)
      : on_cpu_(on_cpu),
        task_(CurrentPass()->weak_from_this()),
        id_(CurrentPass()->id_),
        is_nested_(CurrentPass()->reentrant_depth_ > 0) {}

  bool IsCurrent() const {
    const torch::autograd::GraphTask* const current = CurrentPass();
    if (current == nullptr) return false;
    if (current->id_ == id_ || current->reentrant_depth_ > kDeepestOnOneThread) return true;
    return (is_nested_ || current->reentrant_depth_ > 0) && (!on_cpu_ || IsThisThread());
  }

  // For one that is not current, and has not ended well: false if it has failed.
  bool IsRunning() const {
    if (on_cpu_) return !IsThisThread();
    const auto task = task_.lock();
    return task && !task->has_error_;
  }

 private:
  // The engine moves a deeper pass to a thread of its pool.
  static constexpr int kDeepestOnOneThread = 60;

  bool IsThisThread() const { return thread_ == std::this_thread::get_id(); }

  bool on_cpu_;
  std::weak_ptr<const torch::autograd::GraphTask> task_;
  uint64_t id_;
  bool is_nested_;
  std::thread::id thread_ = std::this_thread::get_id();
};

// A forward pass outside no_sync. Each thread numbers the nodes that it makes, so a range of
// numbers finds the pass's part of a graph, wherever the program kept its results.
struct ForwardPass {
  uint64_t thread;
  uint64_t first_node;
  uint64_t end_node;
  bool has_had_step = false;
};

class ForwardLog {
 public:
  using Passes = std::vector<std::shared_ptr<ForwardPass>>;

  // One that has just ended on this thread.
  std::shared_ptr<ForwardPass> Add(uint64_t first_node) {
    if (passes_.size() == kRemembered) passes_.pop_front();
    return passes_.emplace_back(std::make_shared<ForwardPass>(ForwardPass{
        at::RecordFunction::currentThreadId(), first_node, at::sequence_number::peek()}));
  }

  // Those that made a node of `backward`'s graph.
  Passes ReachedBy(const torch::autograd::GraphTask& backward) const {
    if (passes_.empty()) return {};
    std::vector<std::pair<uint64_t, uint64_t>> nodes;
    const auto note = [&](const torch::autograd::Node* node) {
      nodes.emplace_back(node->thread_id(), node->sequence_nr());
    };
    std::ranges::for_each(backward.graph_roots_, note);
    std::ranges::for_each(backward.nodes_in_graph_, note);
    std::ranges::sort(nodes);
    Passes reached;
    for (const std::shared_ptr<ForwardPass>& pass : passes_) {
      const auto first = std::ranges::lower_bound(nodes, std::pair(pass->thread, pass->first_node));
      if (first != nodes.end() && *first < std::pair(pass->thread, pass->end_node)) {
        reached.push_back(pass);
      }
    }
    return reached;
  }

 private:
  // An older pass is still found through its output tensors.
  static constexpr size_t kRemembered = 1024;

  std::deque<std::shared_ptr<ForwardPass>> passes_;
};

}  // namespace plait::libtorch::detail

#endif  // PLAIT_LIBTORCH_PASSES_HPP_
