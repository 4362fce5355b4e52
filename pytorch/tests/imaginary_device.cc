// The least that makes the simulated imaginary accelerator a PyTorch device, as a vendor would:
// memory, streams, events, copies and views. Every other operator runs on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <array>
#include <list>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "plait/plait.hpp"
#include "plait/plugin.h"

namespace {

using plait::Check;

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 8;

const plait_memory_provider& Hardware() {
  static const plait_memory_provider* const provider = plait::MemoryProviderOf("imaginary");
  return *provider;
}

thread_local c10::DeviceIndex current_device = 0;
// A stream's id is its handle.
thread_local std::array<c10::StreamId, kDevices> current_streams{};

void* HandleOf(c10::StreamId id) { return std::bit_cast<void*>(id); }

// PyTorch's current device need not be the one that the provider has selected.
const plait_memory_provider& On(c10::DeviceIndex device) {
  Check(Hardware().select_device(device));
  return Hardware();
}

struct Block {
  void* memory;
  size_t bytes;
  c10::Stream stream;
  std::vector<c10::Stream> other_streams{};
  std::vector<c10::Event> last_uses{};
};

void Free(void* context);

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    if (!device.has_index()) device = getDevice();
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    void* stream = nullptr;
    Check(On(device.index()).stream_create(&stream));
    return c10::Stream(c10::Stream::UNSAFE, device, std::bit_cast<c10::StreamId>(stream));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return before;
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return HandleOf(stream.id());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    void* event = nullptr;
    record(&event, stream, stream.device_index(), {});
    while (!queryEvent(event)) std::this_thread::yield();
    destroyEvent(event, stream.device_index());
  }

  // Freeing memory waits for all of a device's streams.
  void synchronizeDevice(const c10::DeviceIndex device) const override {
    void* memory = nullptr;
    Check(On(device).allocate(1, &memory));
    Check(Hardware().release(memory));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    auto* const block = data.cast_context<Block>(Free);
    if (block != nullptr && block->stream != stream) block->other_streams.push_back(stream);
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*device*/,
              const c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) Check(On(stream.device_index()).event_create(event));
    Check(On(stream.device_index()).event_record(*event, HandleOf(stream.id())));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr)
      Check(On(stream.device_index()).stream_wait(HandleOf(stream.id()), event));
  }
  bool queryEvent(void* event) const override { return Hardware().event_test(event) == PLAIT_OK; }
  // NOLINTNEXTLINE(bugprone-exception-escape): the provider was found when the event was made.
  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    Hardware().event_destroy(event);
  }
};

// As CUDA's: a block that is freed is reused at once, but only on the stream that it was made for.
// If it was recorded on others, it first waits for those.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Stream stream = Guard().getStream({kType, current_device});
    const std::lock_guard lock(mutex);
    const auto fits = std::ranges::find_if(cached, [&](const Block* each) {
      return each->bytes == bytes && each->stream == stream &&
             std::ranges::all_of(each->last_uses, &c10::Event::query);
    });
    Block* const block = fits != cached.end() ? *fits : new Block{nullptr, bytes, stream};
    if (fits != cached.end()) cached.erase(fits);
    if (block->memory == nullptr) {
      Check(On(current_device).allocate(std::max<size_t>(bytes, 1), &block->memory));
    }
    peak = std::max(peak, in_use += static_cast<int64_t>(bytes));
    return {block->memory, block, Free, {kType, current_device}};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the imaginary device has no lazy copies");
  }

  std::mutex mutex;
  std::list<Block*> cached;  // The last to be freed comes first.
  int64_t in_use = 0;
  int64_t peak = 0;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): tensors may outlive static objects.
Allocator& allocator = *new Allocator;

void Free(void* context) {
  auto* const block = static_cast<Block*>(context);
  const std::lock_guard lock(allocator.mutex);
  block->last_uses.clear();
  for (const c10::Stream& other : std::exchange(block->other_streams, {})) {
    block->last_uses.emplace_back(kType).record(other);
  }
  allocator.in_use -= static_cast<int64_t>(block->bytes);
  allocator.cached.push_front(block);
}

int64_t TakePeakBytes() {
  const std::lock_guard lock(allocator.mutex);
  return std::exchange(allocator.peak, allocator.in_use);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
};

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(type));
}

void CopyBytes(c10::Device device, void* to, const void* from, size_t bytes) {
  Check(On(device.index()).copy(to, from, bytes, HandleOf(current_streams.at(device.index()))));
}

// The same view of a copy of its whole storage.
at::Tensor OnHost(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto elements = static_cast<int64_t>(tensor.storage().nbytes() / tensor.element_size());
  const at::Tensor whole = at::empty({elements}, tensor.options().device(at::kCPU));
  CopyBytes(tensor.device(), whole.mutable_data_ptr(), tensor.storage().data(), whole.nbytes());
  return whole.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

// Within the device a plain copy does not wait, so a missing order between streams shows.
at::Tensor CopyFrom(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  if (from.device() == to.device() && from.is_contiguous() && to.is_contiguous() &&
      from.sizes() == to.sizes() && from.dtype() == to.dtype()) {
    CopyBytes(to.device(), to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
    return to;
  }
  const at::Tensor result = OnHost(to).copy_(OnHost(from));
  if (!to.is_cpu()) {
    CopyBytes(to.device(), to.storage().mutable_data(), result.storage().data(),
              result.storage().nbytes());
  }
  return to;
}

at::Tensor CopyFromAndResize(const at::Tensor& from, const at::Tensor& to) {
  if (from.sizes() != to.sizes()) {
    const at::Tensor fresh = at::empty(from.sizes(), to.options());
    to.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    to.unsafeGetTensorImpl()->set_sizes_contiguous(from.sizes());
  }
  return CopyFrom(from, to, false);
}

void RunOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

}  // namespace

// NOLINTBEGIN
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(imaginary, library) { library.def("take_peak_bytes", TakePeakBytes); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("_copy_from", CopyFrom);
  library.impl("_copy_from_and_resize", CopyFromAndResize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RunOnHost>());
}
// NOLINTEND
