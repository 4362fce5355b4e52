#include "compression.h"

#include "plait/libtorch/replica.hpp"
#include "tensors.h"

namespace plait::libtorch {

at::Tensor TensorOf(const ddp::Bucket& bucket, c10::Device device) {
  return detail::Wrap(bucket.data, {static_cast<int64_t>(bucket.count)}, {1},
                      at::device(device).dtype(detail::ScalarTypeOf(bucket.type)));
}

namespace detail {

CompressionHook::CompressionHook(at::ScalarType type, c10::Device device)
    : options_(at::device(device).dtype(type)) {
  TORCH_CHECK_VALUE(type == at::kHalf || type == at::kBFloat16,
                    "gradients are compressed to bfloat16 or float16, not to ", type);
}

std::optional<Op> CompressionHook::Start(const ddp::Bucket& bucket, int32_t divisor,
                                         void* /*stream*/) {
  if (buckets_.size() <= bucket.index) buckets_.resize(bucket.index + 1);
  auto& [full, compressed] = buckets_[bucket.index];
  // Recovery moves the buckets. A rank that was left out may still write to the old compressed
  // copy, so that is replaced too.
  if (!full.defined() || full.const_data_ptr() != bucket.data.get()) {
    full = TensorOf(bucket, options_.device());
    const int64_t count = full.numel();
    compressed =
        full.element_size() == 2 ? full
        : !full.is_cpu() || count == 0
            ? at::empty({count}, options_)
            : Wrap({Allocate<uint16_t>(count).release(), plait_free}, {count}, {1}, options_);
  }
  // Dividing before the sum keeps it from overflowing.
  compressed.copy_(full.div_(divisor));
  void* const data = compressed.mutable_data_ptr();
  return Op(PLAIT_ALLREDUCE).Buffers(data, data, bucket.count, Elements(compressed).type);
}

void CompressionHook::Finish(const ddp::Bucket& bucket, void* /*stream*/) {
  buckets_[bucket.index].first.copy_(buckets_[bucket.index].second);
}

}  // namespace detail
}  // namespace plait::libtorch
