// A model's tensors, and their gradients' places in a reducer. Not for direct use: see
// plait/libtorch/ddp.hpp.
#ifndef PLAIT_LIBTORCH_GRADIENTS_HPP_
#define PLAIT_LIBTORCH_GRADIENTS_HPP_

#include <ATen/Parallel.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "plait/ddp.hpp"
#include "plait/libtorch/lending.hpp"
#include "plait/libtorch/tensors.hpp"

namespace plait::libtorch::detail {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool sparse = false;  // Its gradient is.
};

inline at::ScalarType GradientType(const at::Tensor& tensor) {
  return tensor.requires_grad() ? tensor.grad_dtype().value_or(tensor.scalar_type())
                                : tensor.scalar_type();
}

inline ddp::Parameter Describe(const NamedTensor& named, c10::Device device) {
  const at::Tensor& tensor = named.tensor;
  TORCH_CHECK_VALUE(tensor.device() == device && !tensor.is_meta(), "\"", named.name, "\" is on ",
                    tensor.device(), "; the whole model must be on one real device, such as ",
                    device.is_meta() ? at::kCPU : device);
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested() &&
                        !tensor.is_quantized() && !tensor.key_set().has(c10::DispatchKey::Python),
                    "\"", named.name, "\" is not an ordinary dense tensor");
  const Elements elements(GradientType(tensor));
  std::string shape = c10::str(tensor.sizes());
  if (elements.each != 1 || elements.type == PLAIT_BYTE ||
      GradientType(tensor) != tensor.scalar_type()) {
    shape += c10::str(" of ", tensor.scalar_type());
  }
  if (IsDense(tensor) && !tensor.is_contiguous())
    shape += c10::str(" with strides ", tensor.strides());
  const bool has_rows = named.sparse && tensor.dim() > 0 && tensor.numel() > 0;
  return {named.name,
          elements.type,
          elements.Count(tensor.numel()),
          shape,
          !tensor.requires_grad(),
          has_rows ? elements.Count(tensor.numel() / tensor.size(0)) : 0,
          tensor.is_complex()};
}

// Behind autograd's back, so that a graph that has saved one of them stays valid.
inline void Broadcast(ddp::Reducer& reducer, const std::vector<at::Tensor>& tensors,
                      c10::Device device) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> dense;
  std::vector<std::span<std::byte>> bytes;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor& each = dense.emplace_back(
        IsDense(tensor) && tensor.device() == device
            ? tensor
            : at::empty(tensor.sizes(), tensor.options().device(device)).copy_(tensor));
    bytes.emplace_back(static_cast<std::byte*>(each.mutable_data_ptr()), each.nbytes());
  }
  reducer.Broadcast(bytes, CurrentStreamHandle(device));
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (dense[i].is_same(tensors[i])) continue;
    // An expanded one cannot be written, and seldom needs to be.
    if (!dense[i].to(tensors[i].device()).equal(tensors[i]))
      tensors[i].variable_data().copy_(dense[i]);
  }
}

inline bool IsLaidOutAs(const at::Tensor& place, const at::Tensor& gradient) {
  return gradient.key_set() == place.key_set() && gradient.dtype() == place.dtype() &&
         gradient.sizes() == place.sizes() && gradient.strides() == place.strides();
}

// One of the two is dense. On one thread, memcpy of cache-sized pieces takes two thirds of copy_'s
// time, since it overwrites whole lines without reading them first.
inline void CopyInto(const at::Tensor& place, const at::Tensor& gradient) {
  if (gradient.is_sparse()) {
    place.zero_().add_(gradient);
  } else if (!place.is_cpu() || at::get_num_threads() > 1 || !IsLaidOutAs(place, gradient)) {
    place.copy_(gradient);
  } else {
    constexpr size_t kPiece = size_t{256} << 10;
    auto* const to = static_cast<std::byte*>(place.mutable_data_ptr());
    const auto* const from = static_cast<const std::byte*>(gradient.const_data_ptr());
    for (size_t at = 0; at < place.nbytes(); at += kPiece) {
      std::memmove(to + at, from + at, std::min(kPiece, place.nbytes() - at));
    }
    place.unsafeGetTensorImpl()->bump_version();
  }
}

// As the arguments of PyTorch's DistributedDataParallel.
struct GradientOptions {
  // `grad` becomes a view of its place in a bucket. Otherwise it is copied there and back.
  bool as_bucket_view = false;
  bool find_unused = false;
};

// One parameter's gradient. The caller turns autograd off. Outside a step, other threads may be
// accumulating into `grad`, so only a step touches it.
class Gradient {
 public:
  Gradient(size_t number, const NamedTensor& named, bool sparse, GradientOptions mode)
      : number_(number),
        name_(named.name),
        parameter_(named.tensor),
        sparse_(sparse),
        mode_(mode),
        options_(named.tensor.options().dtype(GradientType(named.tensor))),
        type_(named.tensor.scalar_type()),
        bytes_(named.tensor.numel() * options_.dtype().itemsize()),
        sizes_(named.tensor.sizes().vec()),
        strides_(IsDense(named.tensor) ? named.tensor.strides().vec()
                                       : at::IntArrayRef(c10::contiguous_strides(sizes_)).vec()) {}

  const at::Tensor& parameter() const { return parameter_; }

  void CheckUnchanged() const {
    TORCH_CHECK(
        parameter_.scalar_type() == type_ && parameter_.device() == options_.device() &&
            parameter_.sizes() == at::IntArrayRef(sizes_),
        "\"", name_,
        "\" changed its type, device or shape after the model was wrapped; wrap it afterwards");
  }

  // As in Lender.
  c10::DataPtr Offer(const ddp::Reducer& reducer, size_t bytes) const {
    const std::shared_ptr<void>& place = reducer.gradient(number_);
    if (!place || !CouldBe(bytes) || !forecast_.FavorsNext() || IsLent(reducer)) return {};
    // A hook may yet read the last step's gradient.
    if (place_.defined() && !IsSoleHolder(place_)) return {};
    return LendingAllocator::Get().Lend(place);
  }
  void Note(size_t bytes, const void* memory) {
    if (CouldBe(bytes)) forecast_.Note(memory);
  }

  void MarkUsed() { is_used_ = true; }

  // A step continues the last, so `grad` may be an average that is about to be averaged again.
  // Ranks that have joined add zeros, and `factor` makes up for those.
  void Continue(double factor) {
    if (is_used_ || !grad().defined()) return;
    if (mode_.as_bucket_view || factor != 1) earlier_ = grad().clone();
    if (factor != 1) grad().mul_(factor);
  }

  // Autograd is about to add to it, in a step. Under reentrant checkpointing that can happen
  // several times.
  void BeforeArrival() {
    if (arrivals_ == 0) is_new_ = !grad().defined();
    if (!given_ || mode_.as_bucket_view || sent_.defined()) return;
    sent_ = grad().defined() ? grad().clone() : at::zeros(sizes_, options_);
  }

  // Autograd has added `incoming` to it, in a step.
  void Arrive(ddp::Reducer& reducer, const at::Tensor& incoming) {
    ++arrivals_;
    if (!grad().defined() || given_ || sparse_ || !reducer.gradient(number_)) return;
    if (mode_.as_bucket_view) BecomeView(reducer, incoming);
    if (arrivals_ >= expected_) Give(reducer);
  }

  // Hands over what Arrive has not.
  void Collect(ddp::Reducer& reducer) {
    if (arrivals_ != 0) expected_ = arrivals_;
    // Without a gradient too, since the reducer then writes zeros.
    if (!given_) Reclaim(reducer);
    const bool has_place = reducer.gradient(number_) != nullptr;
    if (!grad().defined()) {
      // As in PyTorch, a parameter that autograd reached with no gradient gets zeros.
      if (!has_place || given_ || arrivals_ == 0 || mode_.find_unused) return;
      Place(reducer).zero_();
      return reducer.Ready(number_, stream());
    }
    if (!has_place && !parameter_.requires_grad()) return;
    if (sparse_) return GiveRows(reducer);
    if (has_place && !given_) {
      if (mode_.as_bucket_view) MoveIntoPlace(reducer);
      return Give(reducer);
    }
    if (given_ && !mode_.as_bucket_view && !sent_.defined()) return;
    const at::Tensor more = sent_.defined() ? grad().to_dense() - sent_ : grad();
    reducer.Amend(number_, [this, &reducer, more] { Place(reducer).add_(more); });
  }

  // One that no rank used stays as it was.
  void TakeAverage(const ddp::Reducer& reducer) {
    const bool used = reducer.used(number_);
    if (sparse_) {
      if (used) Assign(AverageOfRows(reducer.rows(number_), reducer.divisor()));
    } else if (!mode_.as_bucket_view) {
      if (used) Assign(Place(reducer));
    } else if (reducer.gradient(number_)) {
      // Even if it is unused, so that it lets go of buckets that have moved.
      const at::Tensor& place = Place(reducer);
      if (used || given_) grad() = place;
    }
    if (!used && earlier_.defined()) Assign(earlier_);
    Reset();
  }

  // A tensor that the program set up stays in place, with zeros.
  void Drop() {
    const bool stays = !mode_.as_bucket_view && !is_new_ && grad().defined() &&
                       grad().has_storage() && !IsSoleHolder(grad());
    if (stays) {
      grad().zero_();
    } else {
      grad().reset();
    }
    place_.reset();
    Reset();
  }

  // Takes `grad` away, in a form that a step cannot overwrite.
  at::Tensor SetAside() {
    const at::Tensor own = std::exchange(grad(), {});
    return mode_.as_bucket_view && own.defined() ? own.clone() : own;
  }

  at::Tensor& grad() const { return parameter_.mutable_grad(); }

 private:
  void* stream() const { return CurrentStreamHandle(options_.device()); }

  void Reset() {
    arrivals_ = 0;
    given_ = is_used_ = is_new_ = false;
    rows_ = {};
    sent_.reset();
    earlier_.reset();
    forecast_.Restart();
  }

  // Into the tensor that is there, since the program may hold that, or a buffer under it.
  void Assign(const at::Tensor& average) const {
    // With create_graph it has a graph, which is that of this rank's gradient and not the
    // average's.
    if (grad().defined() && grad().requires_grad()) grad() = grad().detach();
    if (!grad().defined() || (grad().is_sparse() && (!sparse_ || grad().sparse_dim() != 1))) {
      grad() = sparse_ ? average : at::empty_strided(sizes_, strides_, options_).copy_(average);
    } else if (grad().is_sparse()) {
      grad().copy_(average);
    } else {
      CopyInto(grad(), average);
    }
  }

  // Whether an allocation of this size could be its first gradient of the step.
  bool CouldBe(size_t bytes) const { return bytes == bytes_ && !given_ && !grad().defined(); }

  // An empty one has the address of the next.
  bool IsLent(const ddp::Reducer& reducer) const {
    return mode_.as_bucket_view && bytes_ >= LendingAllocator::kFewestBytes &&
           options_.device().is_cpu() &&
           LendingAllocator::Get().HasLent(reducer.gradient(number_).get());
  }

  // If the place went to a tensor that is still in use, that one keeps it.
  void Reclaim(ddp::Reducer& reducer) {
    if (!IsLent(reducer)) return;
    forecast_.Doubt();
    LendingAllocator::Get().WriteOff(reducer.gradient(number_).get());
    reducer.Relocate(number_);
  }

  // The place may have moved, and a program may have assigned to this tensor's `data`.
  const at::Tensor& Place(const ddp::Reducer& reducer) {
    const std::shared_ptr<void>& data = reducer.gradient(number_);
    if (!place_.defined() || place_.storage().data() != data.get() ||
        place_.strides() != at::IntArrayRef(strides_)) {
      place_ = Wrap(data, sizes_, strides_, options_);
    }
    return place_;
  }

  void MoveIntoPlace(ddp::Reducer& reducer) {
    Reclaim(reducer);
    const at::Tensor& place = Place(reducer);
    if (grad().is_same(place)) return;
    CopyInto(place, grad());
    grad() = place;
  }

  void BecomeView(ddp::Reducer& reducer, const at::Tensor& incoming) {
    const bool may_stay = IsLaidOutAs(Place(reducer), grad()) && IsUnshared(grad(), incoming);
    const void* const computed_at = may_stay ? grad().const_data_ptr() : nullptr;
    forecast_.Learn(computed_at);
    if (computed_at == reducer.gradient(number_).get()) {
      place_.unsafeGetTensorImpl()->bump_version();
      grad() = place_;
    } else {
      MoveIntoPlace(reducer);
    }
  }

  void Give(ddp::Reducer& reducer) {
    if (mode_.as_bucket_view) {
      // Whatever comes later then gathers in a new tensor, and not in the bucket that is under way.
      grad().reset();
    } else {
      CopyInto(Place(reducer), grad());
    }
    given_ = true;
    if (is_used_) {
      reducer.Ready(number_, stream());
    } else {
      reducer.Carry(number_, stream());
    }
  }

  void GiveRows(ddp::Reducer& reducer) {
    const bool is_rows = grad().is_sparse() && grad().sparse_dim() == 1;
    const at::Tensor sparse = (is_rows ? grad() : grad().to_dense().to_sparse(1)).coalesce();
    rows_ = {sparse._indices().contiguous(), sparse._values().to(options_.dtype()).contiguous()};
    reducer.Ready(number_,
                  {static_cast<uint64_t>(sparse._nnz()), rows_.first.const_data_ptr<int64_t>(),
                   rows_.second.const_data_ptr()},
                  stream());
  }

  at::Tensor AverageOfRows(const ddp::Rows& rows, int32_t divisor) const {
    const auto borrowed = [&](const void* data, at::IntArrayRef sizes, at::TensorOptions options) {
      if (rows.count == 0) return at::empty(sizes, options);
      return at::from_blob(
          const_cast<void*>(data), sizes, [](void* /*unused*/) {}, options, options.device());
    };
    std::vector<int64_t> sizes = sizes_;
    sizes[0] = static_cast<int64_t>(rows.count);
    return at::_sparse_coo_tensor_unsafe(
               borrowed(rows.indices, {1, sizes[0]}, options_.dtype(at::kLong)).clone(),
               borrowed(rows.values, sizes, options_).div(divisor), sizes_,
               options_.layout(at::kSparse))
        .coalesce();
  }

  size_t number_;
  std::string name_;
  at::Tensor parameter_;
  bool sparse_;
  GradientOptions mode_;
  at::TensorOptions options_;
  at::ScalarType type_;
  size_t bytes_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  at::Tensor place_;
  std::pair<at::Tensor, at::Tensor> rows_;
  at::Tensor sent_;     // What was given, once autograd adds more to `grad`.
  at::Tensor earlier_;  // The last step's average, in case no rank adds to it.
  Forecast forecast_;
  int arrivals_ = 0;
  int expected_ = 1;
  bool given_ = false;
  bool is_used_ = false;  // Autograd has reached it since the last step.
  bool is_new_ = false;   // This step's pass made `grad`, so it is no tensor of the program's.
};

}  // namespace plait::libtorch::detail

#endif  // PLAIT_LIBTORCH_GRADIENTS_HPP_
