// Tensors as Plait's buffers.
#pragma once

#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "ddp/libtorch/tensors.h"
#include "plait/plait.hpp"

namespace plait::pytorch {

using libtorch::detail::Elements;

// Whether its memory holds just its values, in their logical order.
bool IsPlain(const at::Tensor& tensor);

inline bool IsP2p(const Op& op) { return op.kind == PLAIT_SEND || op.kind == PLAIT_RECV; }

// Both must be plain, and either may be undefined. `elements` is the count in their own type.
Op OpOn(plait_kind kind, const at::Tensor& input, const at::Tensor& output, int64_t elements);

// Throws unless `op` applies to the tensor. PREMUL_SUM is the sum of what Premultiplied returns.
plait_reduction ReductionOf(const c10d::ReduceOp& op, const at::Tensor& tensor);
// The factor may differ between ranks, and be on the device, so it cannot be Plait's scale.
at::Tensor Premultiplied(const at::Tensor& tensor, const c10d::ReduceOp& op);

// These throw ValueError.
const at::Tensor& OnlyTensor(const std::vector<at::Tensor>& tensors);
// `count` tensors, with the type and device of `like`.
void CheckList(const std::vector<at::Tensor>& tensors, size_t count, const at::Tensor& like);
// `tensor` has `elements`, with the type and device of `like`.
void CheckFits(const at::Tensor& tensor, int64_t elements, const at::Tensor& like);

}  // namespace plait::pytorch
