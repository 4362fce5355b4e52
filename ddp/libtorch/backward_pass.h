// Hooks into autograd's backward passes, which its engine calls graph tasks.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <functional>
#include <memory>
#include <thread>

#include "plait/libtorch/replica.hpp"

namespace plait::libtorch::detail {

using NodePointer = decltype(torch::autograd::Edge::function);

// The backward pass that this thread is running, or null.
const torch::autograd::GraphTask* CurrentPass();

void AddPreHook(torch::autograd::Node& node, std::function<void()> hook);
// Returns the key for Node::del_post_hook.
uintptr_t AddPostHook(torch::autograd::Node& node, std::function<void()> hook,
                      std::weak_ptr<Replica> owner = {});
// Once the current pass has succeeded, runs `if_outermost`. But if the pass is nested in a node of
// another, as a reentrant checkpoint's is, `in_outer` runs in the outer pass, after that node.
void AfterPass(std::function<void()> if_outermost, std::function<void()> in_outer);

// Identifies the pass that is current at its construction, with the passes nested in that. On the
// CPU, the thread that began a pass runs all of it. On a device, one thread runs every pass.
class PassIdentity {
 public:
  explicit PassIdentity(bool on_cpu) : on_cpu_(on_cpu) {}
  bool IsCurrent() const;
  // For a pass that is not current and has not succeeded: whether it has failed, or still runs.
  bool HasFailed() const;

 private:
  bool on_cpu_;
  std::weak_ptr<const torch::autograd::GraphTask> task_ = CurrentPass()->weak_from_this();
  uint64_t id_ = CurrentPass()->id_;
  bool is_nested_ = CurrentPass()->reentrant_depth_ > 0;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace plait::libtorch::detail
