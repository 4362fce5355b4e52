// Converts between libtorch's tensors, types and devices, and Plait's.
#pragma once

#include <ATen/ATen.h>

#include <memory>
#include <string>

#include "plait/plugin.h"

namespace plait::libtorch::detail {

// The Plait type that carries a tensor. Complex numbers go as pairs, and unknown types as bytes.
struct Elements {
  explicit Elements(at::ScalarType scalar);
  explicit Elements(const at::Tensor& tensor) : Elements(tensor.scalar_type()) {}
  uint64_t Count(int64_t numel) const { return static_cast<uint64_t>(numel) * per_value; }

  plait_type type = PLAIT_BYTE;
  uint64_t per_value = 1;
};

at::ScalarType ScalarTypeOf(plait_type type);

// The backend whose memory provider is named as the device's type. `preferred` is asked first.
std::pair<std::string, const plait_memory_provider*> FindProvider(c10::Device device,
                                                                  const std::string& preferred);
void* StreamHandle(const c10::Stream& stream);
void* CurrentStreamHandle(c10::Device device);
// From PyTorch's allocator, as ddp::Options::allocate.
std::shared_ptr<void> AllocateOn(c10::Device device, uint64_t bytes);

// A tensor that keeps `data` alive.
at::Tensor Wrap(const std::shared_ptr<void>& data, at::IntArrayRef sizes, at::IntArrayRef strides,
                at::TensorOptions options);
// Whether the tensor's memory holds just its values, in any order.
bool IsDense(const at::Tensor& tensor);

}  // namespace plait::libtorch::detail
