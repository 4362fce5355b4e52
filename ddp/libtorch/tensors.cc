#include "tensors.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <torch/version.h>

#include <algorithm>
#include <vector>

#include "plait/libtorch/replica.hpp"
#include "plait/plait.hpp"

namespace plait::libtorch {

at::Tensor TensorOf(const ddp::Bucket& bucket, c10::Device device) {
  return detail::Wrap(bucket.data, {static_cast<int64_t>(bucket.count)}, {1},
                      at::device(device).dtype(detail::ScalarTypeOf(bucket.type)));
}

namespace detail {

constexpr std::pair<at::ScalarType, plait_type> kScalarTypes[] = {
    {at::kFloat, PLAIT_FLOAT32},
    {at::kBFloat16, PLAIT_BFLOAT16},
    {at::kHalf, PLAIT_FLOAT16},
    {at::kDouble, PLAIT_FLOAT64},
    {at::kLong, PLAIT_INT64},
    {at::kInt, PLAIT_INT32},
    {at::kShort, PLAIT_INT16},
    {at::kChar, PLAIT_INT8},
    {at::kUInt64, PLAIT_UINT64},
    {at::kUInt32, PLAIT_UINT32},
    {at::kUInt16, PLAIT_UINT16},
    {at::kByte, PLAIT_UINT8},
    {at::kBool, PLAIT_BOOL},
    {at::kFloat8_e4m3fn, PLAIT_FLOAT8_E4M3},
    {at::kFloat8_e5m2, PLAIT_FLOAT8_E5M2}};

Elements::Elements(at::ScalarType scalar) {
  const auto* const known = std::ranges::find(kScalarTypes, c10::toRealValueType(scalar),
                                              &std::pair<at::ScalarType, plait_type>::first);
  if (known != std::end(kScalarTypes)) type = known->second;
  per_value = c10::elementSize(scalar) / plait_type_size(type);
}

at::ScalarType ScalarTypeOf(plait_type type) {
  for (const auto& [scalar, each] : kScalarTypes) {
    if (each == type) return scalar;
  }
  return at::kByte;
}

std::pair<std::string, const plait_memory_provider*> FindProvider(c10::Device device,
                                                                  const std::string& preferred) {
  std::vector<std::string> names{preferred};
  Check(plait_backend_list(
      [](void* context, const void* name, uint64_t bytes) {
        static_cast<decltype(names)*>(context)->emplace_back(static_cast<const char*>(name), bytes);
      },
      &names));
  const std::string type = c10::DeviceTypeName(device.type(), true);
  std::string problems;
  for (const std::string& name : names) {
    const void* table = nullptr;
    const plait_status status =
        plait_backend_extension(name.c_str(), PLAIT_MEMORY_PROVIDER_EXTENSION, &table);
    if (status != PLAIT_OK && status != PLAIT_ERROR_NOT_FOUND) {
      problems += "\n  " + name + ": " + plait_error_message();
    }
    const auto* const provider = static_cast<const plait_memory_provider*>(table);
    if (provider != nullptr && provider->name != nullptr && provider->name == type)
      return {name, provider};
  }
  throw Error(PLAIT_ERROR_NOT_FOUND,
              "no backend provides " + type +
                  " memory; see `plait info`, or add one to PLAIT_PLUGIN_PATH" +
                  (problems.empty() ? "" : ". These cannot be loaded:" + problems));
}

void* StreamHandle(const c10::Stream& stream) {
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 211
  return stream.native_handle();
#else
  // 2.10 has only CUDAStream::stream(), whose header needs a CUDA toolkit. That class is a Stream.
  static void* const kCudaStream = [] {
    void* const library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return library != nullptr ? dlsym(library, "_ZNK3c104cuda10CUDAStream6streamEv") : nullptr;
  }();
  TORCH_CHECK(stream.device().is_cuda() && kCudaStream != nullptr,
              "Plait needs PyTorch 2.11 or later for tensors on ", stream.device());
  return reinterpret_cast<void* (*)(const c10::Stream*)>(kCudaStream)(&stream);
#endif
}

void* CurrentStreamHandle(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  return StreamHandle(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

std::shared_ptr<void> AllocateOn(c10::Device device, uint64_t bytes) {
  const c10::impl::VirtualGuardImpl streams(device.type());
  const at::Tensor whole =
      at::empty({static_cast<int64_t>(bytes)}, at::device(device).dtype(at::kByte));
  // The current stream may still have work on this memory, for the tensor that had it before.
  streams.getStream(device).synchronize();
  return {whole.mutable_data_ptr(), [whole, streams, device](void* /*unused*/) {
            streams.recordDataPtrOnStream(whole.storage().data_ptr(), streams.getStream(device));
          }};
}

at::Tensor Wrap(const std::shared_ptr<void>& data, at::IntArrayRef sizes, at::IntArrayRef strides,
                at::TensorOptions options) {
  return at::from_blob(
      data.get(), sizes, strides, [data](void* /*unused*/) {}, options, options.device());
}

bool IsDense(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

}  // namespace detail
}  // namespace plait::libtorch
