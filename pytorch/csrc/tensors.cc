#include "pytorch/csrc/tensors.h"

#include <array>

namespace plait::pytorch {

bool IsPlain(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
      "Plait takes dense tensors, and sparse COO ones in all_reduce; this has the layout ",
      tensor.layout(), " and the type ", tensor.toString());
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

Op OpOn(plait_kind kind, const at::Tensor& input, const at::Tensor& output, int64_t elements) {
  const Elements traits(input.defined() ? input : output);
  return Op(kind).Buffers(input.defined() ? input.const_data_ptr() : nullptr,
                          output.defined() ? output.mutable_data_ptr() : nullptr,
                          traits.Count(elements), traits.type);
}

plait_reduction ReductionOf(const c10d::ReduceOp& op, const at::Tensor& tensor) {
  // By PyTorch's number.
  constexpr auto kReductions =
      std::to_array<plait_reduction>({PLAIT_SUM, PLAIT_AVERAGE, PLAIT_PRODUCT, PLAIT_MIN, PLAIT_MAX,
                                      PLAIT_BIT_AND, PLAIT_BIT_OR, PLAIT_BIT_XOR, PLAIT_SUM});
  TORCH_CHECK_VALUE(op.op_ < kReductions.size(), "Plait has no reduction number ", int{op.op_});
  const plait_reduction reduction = kReductions[op.op_];
  const bool linear = reduction == PLAIT_SUM || reduction == PLAIT_AVERAGE;
  TORCH_CHECK_VALUE(Elements(tensor).type != PLAIT_BYTE && (linear || !tensor.is_complex()),
                    "Plait has no ", plait_name_format(PLAIT_REDUCTIONS, reduction), " of ",
                    tensor.scalar_type(), "; convert the tensor");
  return reduction;
}

at::Tensor Premultiplied(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return tensor;
  TORCH_CHECK_VALUE(op.supplement_ && (tensor.is_floating_point() || tensor.is_complex()),
                    "PREMUL_SUM takes a factor and a floating-point tensor");
  const auto& given = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  if (!given.tensor_factor.defined()) return tensor.detach() * given.double_factor;
  // Two scalars would give the wider type.
  return (tensor.detach() * given.tensor_factor.detach().reshape({})).to(tensor.scalar_type());
}

const at::Tensor& OnlyTensor(const std::vector<at::Tensor>& tensors) {
  TORCH_CHECK_VALUE(tensors.size() == 1, "Plait takes one tensor a rank, not ", tensors.size());
  return tensors[0];
}

void CheckList(const std::vector<at::Tensor>& tensors, size_t count, const at::Tensor& like) {
  TORCH_CHECK_VALUE(tensors.size() == count, "a list has ", tensors.size(),
                    " tensors, but must have one for each of ", count);
  for (const at::Tensor& each : tensors) CheckFits(each, each.numel(), like);
}

void CheckFits(const at::Tensor& tensor, int64_t elements, const at::Tensor& like) {
  TORCH_CHECK_VALUE(tensor.scalar_type() == like.scalar_type() && tensor.device() == like.device(),
                    "one tensor is ", tensor.scalar_type(), " on ", tensor.device(),
                    " but another is ", like.scalar_type(), " on ", like.device());
  TORCH_CHECK_VALUE(tensor.numel() == elements, "a tensor has ", tensor.numel(),
                    " elements, but this call takes ", elements);
}

}  // namespace plait::pytorch
