#include "gradient.h"

#include <ATen/Parallel.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cassert>
#include <cstring>

#include "tensors.h"

namespace plait::libtorch::detail {
namespace {

using torch::autograd::impl::is_tensor_stealable;

at::ScalarType GradientType(const at::Tensor& tensor) {
  return tensor.requires_grad() ? tensor.grad_dtype().value_or(tensor.scalar_type())
                                : tensor.scalar_type();
}

bool HaveSameLayout(const at::Tensor& a, const at::Tensor& b) {
  return a.key_set() == b.key_set() && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

// `to` or `from` is dense. On one thread, memcpy of cache-sized pieces takes two thirds of copy_'s
// time, since it overwrites whole cache lines without reading them first.
void CopyInto(const at::Tensor& to, const at::Tensor& from) {
  if (from.is_sparse()) {
    to.zero_().add_(from);
  } else if (!to.is_cpu() || at::get_num_threads() > 1 || !HaveSameLayout(to, from)) {
    to.copy_(from);
  } else {
    constexpr size_t kPiece = size_t{256} << 10;
    auto* const output = static_cast<std::byte*>(to.mutable_data_ptr());
    const auto* const input = static_cast<const std::byte*>(from.const_data_ptr());
    for (size_t at = 0; at < to.nbytes(); at += kPiece) {
      std::memmove(output + at, input + at, std::min(kPiece, to.nbytes() - at));
    }
    to.unsafeGetTensorImpl()->bump_version();
  }
}

bool IsSoleOwner(const at::Tensor& tensor) {
  return is_tensor_stealable(tensor) && tensor.storage().use_count() == 1;
}

// Whether neither the program nor the rest of the pass can reach `grad`'s memory. `incoming` is the
// input of its AccumulateGrad node, which still holds it.
bool IsUnshared(const at::Tensor& grad, const at::Tensor& incoming) {
  if (!grad.has_storage() || !is_tensor_stealable(grad)) return false;
  size_t owners = 1;
  if (incoming.defined() && incoming.has_storage() && incoming.is_alias_of(grad)) {
    if (!is_tensor_stealable(incoming)) return false;
    if (incoming.is_view() && !is_tensor_stealable(at::Tensor(incoming._base()), 2)) return false;
    owners += incoming.is_view() ? 2 : 1;
  }
  // A copy-on-write clone shares the memory without sharing the storage, and changes its context.
  const c10::DataPtr& memory = grad.storage().data_ptr();
  return grad.storage().use_count() == owners && memory.get() == memory.get_context();
}

}  // namespace

ddp::Parameter Describe(const NamedTensor& named, c10::Device device) {
  const at::Tensor& tensor = named.tensor;
  TORCH_CHECK_VALUE(tensor.device() == device && !tensor.is_meta(), "\"", named.name, "\" is on ",
                    tensor.device(), "; the whole model must be on one real device, such as ",
                    device.is_meta() ? at::kCPU : device);
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested() &&
                        !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python),
                    "\"", named.name, "\" is not an ordinary dense tensor");
  const Elements elements(GradientType(tensor));
  std::string shape = c10::str(tensor.sizes());
  if (elements.per_value != 1 || elements.type == PLAIT_BYTE ||
      GradientType(tensor) != tensor.scalar_type()) {
    shape += c10::str(" of ", tensor.scalar_type());
  }
  if (IsDense(tensor) && !tensor.is_contiguous())
    shape += c10::str(" with strides ", tensor.strides());
  const bool has_rows = named.has_sparse_gradient && tensor.dim() > 0 && tensor.numel() > 0;
  const uint64_t count = elements.Count(tensor.numel());
  const uint64_t row = has_rows ? count / tensor.size(0) : 0;
  const bool frozen = !tensor.requires_grad();
  return {named.name, elements.type, count, shape, frozen, row, tensor.is_complex()};
}

Gradient::Gradient(ddp::Reducer& reducer, size_t index, const NamedTensor& named, bool is_sparse,
                   const ReplicaOptions& options)
    : reducer_(reducer),
      index_(index),
      name_(named.name),
      parameter_(named.tensor),
      is_sparse_(is_sparse),
      as_bucket_view_(options.gradient_as_bucket_view),
      find_unused_(options.find_unused_parameters),
      options_(parameter_.options().dtype(GradientType(parameter_))),
      parameter_type_(parameter_.scalar_type()),
      bytes_(parameter_.numel() * options_.dtype().itemsize()),
      sizes_(parameter_.sizes().vec()),
      strides_(IsDense(parameter_) ? parameter_.strides().vec()
                                   : at::IntArrayRef(c10::contiguous_strides(sizes_)).vec()) {}

void Gradient::CheckParameterUnchanged() const {
  TORCH_CHECK(
      parameter_.scalar_type() == parameter_type_ && parameter_.device() == options_.device() &&
          parameter_.sizes() == at::IntArrayRef(sizes_),
      "\"", name_,
      "\" changed its type, device or shape after the model was wrapped; wrap it afterwards");
}

at::Tensor Gradient::TakeGrad() {
  const at::Tensor own = std::exchange(grad(), {});
  return as_bucket_view_ && own.defined() ? own.clone() : own;
}

c10::DataPtr Gradient::TryAllocate(size_t bytes) const {
  if (!slot() || !CouldBeGradient(bytes) || !predictor_.PredictsNext() || IsSlotTaken()) return {};
  // The program, or one of its hooks, may still read the last step's gradient there.
  if (bucket_view_.defined() && !IsSoleOwner(bucket_view_)) return {};
  return AllocateSlot(slot());
}

void Gradient::OnAllocated(size_t bytes, const void* memory) {
  if (CouldBeGradient(bytes)) predictor_.Record(memory);
}

void Gradient::ContinueLastStep(double factor) {
  if (is_used_ || !grad().defined()) return;
  if (as_bucket_view_ || factor != 1) last_average_ = grad().clone();
  if (factor != 1) grad().mul_(factor);
}

void Gradient::BeforeAccumulate() {
  if (accumulations_ == 0) is_new_ = !grad().defined();
  if (!is_ready_ || as_bucket_view_ || sent_.defined()) return;
  sent_ = grad().defined() ? grad().clone() : at::zeros(sizes_, options_);
}

void Gradient::AfterAccumulate(const at::Tensor& incoming) {
  ++accumulations_;
  if (!grad().defined() || is_ready_ || is_sparse_ || !slot()) return;
  if (as_bucket_view_) MakeGradBucketView(incoming);
  if (accumulations_ >= expected_accumulations_) MarkReady();
}

void Gradient::Finalize() {
  if (accumulations_ != 0) expected_accumulations_ = accumulations_;
  // Even if there is no gradient, since the reducer then writes zeros to the slot.
  if (!is_ready_) RelocateIfSlotTaken();
  if (!grad().defined()) {
    // As in PyTorch, a parameter that autograd reached with no gradient gets zeros.
    if (!slot() || is_ready_ || accumulations_ == 0 || find_unused_) return;
    BucketView().zero_();
    return reducer_.Ready(index_, CurrentStreamHandle(options_.device()));
  }
  if (!slot() && !parameter_.requires_grad()) return;
  if (is_sparse_) return MarkSparseReady();
  if (slot() && !is_ready_) {
    if (as_bucket_view_) MoveGradToBucket();
    return MarkReady();
  }
  if (is_ready_ && !as_bucket_view_ && !sent_.defined()) return;
  const at::Tensor more = sent_.defined() ? grad().to_dense() - sent_ : grad();
  reducer_.Amend(index_, [this, more] { BucketView().add_(more); });
}

void Gradient::CopyBucketToGrad() {
  const bool used = reducer_.used(index_);
  if (used && (is_sparse_ || !as_bucket_view_)) {
    Assign(is_sparse_ ? SparseAverage() : BucketView());
  } else if (!is_sparse_ && as_bucket_view_ && slot()) {
    // Refreshed even if the parameter is unused, to let go of buckets that have moved.
    const at::Tensor& view = BucketView();
    if (used || is_ready_) grad() = view;
  }
  if (!used && last_average_.defined()) Assign(last_average_);
  Reset();
}

void Gradient::Discard() {
  if (!as_bucket_view_ && !is_new_ && grad().defined() && grad().has_storage() &&
      !IsSoleOwner(grad())) {
    grad().zero_();
  } else {
    grad().reset();
  }
  bucket_view_.reset();
  Reset();
}

void Gradient::Reset() {
  accumulations_ = 0;
  is_ready_ = is_used_ = is_new_ = false;
  sparse_rows_ = {};
  sent_.reset();
  last_average_.reset();
  predictor_.Restart();
}

// Writes into the existing `.grad`, since the program may hold that tensor, or a buffer under it.
void Gradient::Assign(const at::Tensor& average) const {
  // With create_graph, `.grad` has the graph of this rank's gradient, which is not the average's.
  if (grad().defined() && grad().requires_grad()) grad() = grad().detach();
  if (!grad().defined() || (grad().is_sparse() && (!is_sparse_ || grad().sparse_dim() != 1))) {
    grad() = is_sparse_ ? average : at::empty_strided(sizes_, strides_, options_).copy_(average);
  } else if (grad().is_sparse()) {
    grad().copy_(average);
  } else {
    CopyInto(grad(), average);
  }
}

bool Gradient::CouldBeGradient(size_t bytes) const {
  return bytes == bytes_ && !is_ready_ && !grad().defined();
}

// The size is checked since an empty slot has the address of the next one.
bool Gradient::IsSlotTaken() const {
  return as_bucket_view_ && bytes_ >= kMinInPlaceBytes && options_.device().is_cpu() &&
         IsSlotAllocated(slot().get());
}

// A tensor that was allocated in the slot and is still alive keeps that memory. The bucket moves.
void Gradient::RelocateIfSlotTaken() {
  if (!IsSlotTaken()) return;
  predictor_.BackOff();
  MarkSlotMispredicted(slot().get());
  reducer_.Relocate(index_);
}

// Made again if the slot has moved, or the program has assigned to the view's `data`.
const at::Tensor& Gradient::BucketView() {
  if (!bucket_view_.defined() || bucket_view_.storage().data() != slot().get() ||
      bucket_view_.strides() != at::IntArrayRef(strides_)) {
    bucket_view_ = Wrap(slot(), sizes_, strides_, options_);
  }
  return bucket_view_;
}

void Gradient::MoveGradToBucket() {
  RelocateIfSlotTaken();
  if (grad().is_same(BucketView())) return;
  CopyInto(bucket_view_, grad());
  grad() = bucket_view_;
}

void Gradient::MakeGradBucketView(const at::Tensor& incoming) {
  const bool may_stay = HaveSameLayout(BucketView(), grad()) && IsUnshared(grad(), incoming);
  const void* const computed_at = may_stay ? grad().const_data_ptr() : nullptr;
  predictor_.Learn(computed_at);
  if (computed_at != slot().get()) return MoveGradToBucket();
  bucket_view_.unsafeGetTensorImpl()->bump_version();
  grad() = bucket_view_;
}

void Gradient::MarkReady() {
  assert(!is_ready_ && grad().defined());
  if (as_bucket_view_) {
    // Later accumulations then go to a new tensor, and not to a bucket that is being reduced.
    grad().reset();
  } else {
    CopyInto(BucketView(), grad());
  }
  is_ready_ = true;
  void* const stream = CurrentStreamHandle(options_.device());
  is_used_ ? reducer_.Ready(index_, stream) : reducer_.Carry(index_, stream);
}

void Gradient::MarkSparseReady() {
  const bool is_rows = grad().is_sparse() && grad().sparse_dim() == 1;
  const at::Tensor sparse = (is_rows ? grad() : grad().to_dense().to_sparse(1)).coalesce();
  auto& [indices, values] = sparse_rows_;
  indices = sparse._indices().contiguous();
  values = sparse._values().to(options_.dtype()).contiguous();
  const ddp::Rows rows{static_cast<uint64_t>(sparse._nnz()), indices.const_data_ptr<int64_t>(),
                       values.const_data_ptr()};
  reducer_.Ready(index_, rows, CurrentStreamHandle(options_.device()));
}

at::Tensor Gradient::SparseAverage() const {
  const ddp::Rows rows = reducer_.rows(index_);
  const auto view = [&](const void* data, at::IntArrayRef sizes, at::TensorOptions options) {
    if (rows.count == 0) return at::empty(sizes, options);
    return at::from_blob(
        const_cast<void*>(data), sizes, [](void* /*unused*/) {}, options, options.device());
  };
  std::vector<int64_t> sizes = sizes_;
  sizes[0] = static_cast<int64_t>(rows.count);
  const at::Tensor indices = view(rows.indices, {1, sizes[0]}, options_.dtype(at::kLong)).clone();
  const at::Tensor values = view(rows.values, sizes, options_).div(reducer_.divisor());
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes_, options_.layout(at::kSparse))
      .coalesce();
}

}  // namespace plait::libtorch::detail
