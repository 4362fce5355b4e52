// A task's reduction, in one pass or as one node's step of the tree. Partial results of 8- and
// 16-bit floats are float32, so that a result is rounded to its type only once.
#pragma once

#include <bit>
#include <span>
#include <utility>

#include "plugins/shm/system.h"
#include "plugins/shm/tree.h"

namespace plait::shm {

class Reduction {
 public:
  explicit Reduction(int ranks) : ranks_(ranks) {}

  // The task must last until the next is chosen, or until this is used no more.
  void Choose(const plait_task& task) {
    task_ = &task;
    if (chosen_ == std::pair(task.type, task.reduction)) return;
    chosen_ = {task.type, task.reduction};
    kernel_ = host->reduce_kernel(task.type, task.reduction);
    wide_kernel_ = shm_host->wide_kernel(task.type, task.reduction);
  }
  // How many times as large as the task's elements a partial result's are.
  uint64_t widening() const {
    return wide_kernel_ != nullptr ? sizeof(float) / task_->element_bytes : 1;
  }

  // From every rank's data. `bytes` is always of the task's own elements.
  void InOnePass(const void* const* inputs, std::span<void* const> outputs, uint64_t bytes) const {
    kernel_(inputs, ranks_, outputs.data(), outputs.size(), CountOf(bytes), divisor(),
            task_->scale);
  }
  // From each child of a node. The output is a partial result, except at the root.
  void AtNode(const Tree::Node& node, const void* const* inputs, void* output,
              uint64_t bytes) const {
    const bool last = node.parent == nullptr;
    const uint32_t by = last ? divisor() : 1;
    const double scale = last ? task_->scale : 1;
    const uint32_t count = node.children.size();
    if (wide_kernel_ == nullptr)
      return kernel_(inputs, count, &output, 1, CountOf(bytes), by, scale);
    uint32_t partials = 0;
    for (uint32_t i = 0; i < count; ++i)
      partials |= uint32_t{node.children[i].node != nullptr} << i;
    wide_kernel_(inputs, count, partials, output, last, CountOf(bytes), by, scale);
  }

 private:
  uint64_t CountOf(uint64_t bytes) const { return bytes >> std::countr_zero(task_->element_bytes); }
  uint32_t divisor() const { return task_->reduction == PLAIT_AVERAGE ? ranks_ : 1; }

  uint32_t ranks_;
  const plait_task* task_ = nullptr;
  std::pair<plait_type, plait_reduction> chosen_{-1, -1};
  plait_reduce_kernel kernel_ = nullptr;
  ShmHost::WideKernel wide_kernel_ = nullptr;
};

}  // namespace plait::shm
