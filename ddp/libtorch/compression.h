// The communication hook that averages float32 and float64 buckets in 16 bits.
#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "plait/ddp.hpp"

namespace plait::libtorch::detail {

class CompressionHook final : public ddp::Hook {
 public:
  CompressionHook(at::ScalarType type, c10::Device device);
  std::optional<Op> Start(const ddp::Bucket& bucket, int32_t divisor, void* stream) override;
  void Finish(const ddp::Bucket& bucket, void* stream) override;
  // Call it when the buckets have moved, to free the old ones.
  void ReleaseBuckets() { buckets_.clear(); }

 private:
  at::TensorOptions options_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buckets_;  // Each, and its compressed copy.
};

}  // namespace plait::libtorch::detail
