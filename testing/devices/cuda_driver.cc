// A stand-in for libcuda.so.1: the calls that Plait makes, on simulated devices.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <span>
#include <string_view>

#include "testing/devices/cuda_controls.h"
#include "testing/devices/cuda_graphs.h"

namespace simulated = plait::simulated;
using simulated::Cuda;
using simulated::InvalidatesCapture;
using simulated::Of;

namespace {

// A device's context is the address of its element in this array.
std::array<char, 64> contexts;

// A device fault is permanent: every later call reports it.
template <typename Body>
CUresult Do(Body body) {
  if (simulated::DevicesBroken()) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return CUDA_SUCCESS;
  } else {
    return body();
  }
}

}  // namespace

simulated::CudaControls& simulated::Cuda() {
  static CudaControls controls;
  return controls;
}

int& simulated::EventQueries() {
  thread_local int count = 0;
  return count;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned /*flags*/) {
  return simulated::DeviceCount() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NO_DEVICE         ? "no simulated device is present"
          : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "a simulated illegal memory access"
          : error == CUDA_ERROR_OUT_OF_MEMORY   ? "out of memory"
                                                : "a simulated error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = simulated::DeviceCount();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return number >= 0 && number < simulated::DeviceCount() ? CUDA_SUCCESS
                                                          : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice /*device*/) {
  std::snprintf(name, room, "simulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  *value = Cuda().architecture;
  return attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? CUDA_SUCCESS
                                                                   : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(&contexts.at(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  simulated::SelectedDevice() =
      static_cast<int>(reinterpret_cast<char*>(context) - contexts.data());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const int device = simulated::SelectedDevice();
  *context = device < 0 ? nullptr : reinterpret_cast<CUcontext>(&contexts.at(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = simulated::SelectedDevice();
  return *device < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++Cuda().allocations;
  *address = reinterpret_cast<CUdeviceptr>(simulated::Allocate(bytes));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++Cuda().allocations;
  *memory = simulated::AllocatePinned(bytes);
  return *memory != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++Cuda().frees;
  return Do([&] { simulated::Release(Of(address)); });
}

CUresult cuMemFreeHost(void* memory) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++Cuda().frees;
  return Do([&] { simulated::Release(memory); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ++Cuda().copies;
  return Do([&] {
    return simulated::Enqueue(
        stream, [=](simulated::Stream* on) { simulated::Copy(Of(to), Of(from), bytes, on); });
  });
}

// It compiles nothing, and knows the nccl plugin's one kernel by its name.
CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *module = reinterpret_cast<CUmodule>(contexts.data());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(module);
  return std::string_view(name) == "plait_normalize_bools" ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction /*function*/, unsigned /*x*/, unsigned /*y*/, unsigned /*z*/,
                        unsigned /*threads_x*/, unsigned /*threads_y*/, unsigned /*threads_z*/,
                        unsigned /*shared*/, CUstream stream, void** arguments, void** /*extra*/) {
  const uint64_t count = *static_cast<uint64_t*>(arguments[1]);
  const std::span data(
      simulated::Reach(*static_cast<void**>(arguments[0]), count, simulated::SelectedDevice()),
      count);
  const auto kernel = [data] {
    for (std::byte& each : data) each = std::min(each, std::byte{1});
  };
  return Do([&] {
    return simulated::Enqueue(stream,
                              [=](simulated::Stream* on) { simulated::Launch(on, kernel); });
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  if (flags != CU_STREAM_NON_BLOCKING) simulated::RuleBroken("a stream does not wait for others");
  return Do([&] { *stream = reinterpret_cast<CUstream>(simulated::CreateStream()); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Do([&] { simulated::DestroyStream(Of(stream)); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  ++Cuda().stream_waits;
  return Do([&] { return simulated::WaitForEvent(stream, event); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  ++Cuda().event_creations;
  return Do([&] { *event = reinterpret_cast<CUevent>(simulated::CreateEvent()); });
}

CUresult cuEventDestroy(CUevent event) {
  simulated::ForgetEvent(event);
  simulated::DestroyEvent(Of(event));
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ++Cuda().event_records;
  return Do([&] { return simulated::RecordEvent(event, stream); });
}

CUresult cuEventQuery(CUevent event) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++simulated::EventQueries();
  return Do([&] { return simulated::QueryEvent(event); });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
