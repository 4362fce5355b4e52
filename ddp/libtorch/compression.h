// The communication hook that averages float32 and float64 buckets in 16 bits.
#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "plait/libtorch/replica.hpp"
#include "tensors.h"

namespace plait::libtorch::detail {

class CompressionHook final : public ddp::Hook {
 public:
  CompressionHook(at::ScalarType type, c10::Device device)
      : options_(at::device(device).dtype(type)) {
    TORCH_CHECK_VALUE(type == at::kHalf || type == at::kBFloat16,
                      "gradients are compressed to bfloat16 or float16, not to ", type);
  }

  std::optional<Op> Start(const ddp::Bucket& bucket, int32_t divisor, void* /*stream*/) override {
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

  void Finish(const ddp::Bucket& bucket, void* /*stream*/) override {
    buckets_[bucket.index].first.copy_(buckets_[bucket.index].second);
  }

  // Call it when the buckets have moved, to free the old ones.
  void ReleaseBuckets() { buckets_.clear(); }

 private:
  at::TensorOptions options_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buckets_;  // Each, and its compressed copy.
};

}  // namespace plait::libtorch::detail
