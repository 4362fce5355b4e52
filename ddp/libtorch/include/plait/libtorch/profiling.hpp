// Shows a reducer's operations in PyTorch's profiler. Not for direct use: see
// plait/libtorch/ddp.hpp.
#ifndef PLAIT_LIBTORCH_PROFILING_HPP_
#define PLAIT_LIBTORCH_PROFILING_HPP_

#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <functional>
#include <memory>

#include "plait/libtorch/tensors.hpp"

namespace plait::libtorch::detail {

// A ddp::Observer. Its events have the names that torch.distributed's calls have on Plait.
inline std::function<void()> RecordInProfiler(const Op& op) {
  if (!at::hasCallbacks()) return {};
  const auto record = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  if (!record->isActive()) return {};
  const char* const name = op.kind == PLAIT_ALLREDUCE   ? "plait:all_reduce"
                           : op.kind == PLAIT_BROADCAST ? "plait:broadcast"
                                                        : "plait:all_gather";
  const c10::IValue shape =
      at::Tensor(at::detail::empty_meta({static_cast<int64_t>(op.count)}, ScalarTypeOf(op.type)));
  record->_setAsync();
  record->before(name, c10::ArrayRef<const c10::IValue>(&shape, 1));
  // The profiler's state belongs to this thread, and another may see the end.
  return at::wrapPropagateTLSState([record] { record->end(); });
}

}  // namespace plait::libtorch::detail

#endif  // PLAIT_LIBTORCH_PROFILING_HPP_
