// A stand-in for libcuda.so.1: the calls that Plait makes, on simulated devices.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <array>
#include <atomic>
#include <bit>
#include <cstdio>
#include <utility>

#include "testing/devices/hardware.h"

namespace simulated = plait::simulated;

namespace {

// A device's context is the address of its element in this array.
std::array<char, 64> contexts;

simulated::Stream* Of(CUstream stream) { return reinterpret_cast<simulated::Stream*>(stream); }
simulated::Event* Of(CUevent event) { return reinterpret_cast<simulated::Event*>(event); }
void* Of(CUdeviceptr address) { return std::bit_cast<void*>(address); }

// Only a capture's effect on other calls is simulated, so nothing may be put on its stream.
std::atomic<bool> capturing = false;
std::atomic<bool> capture_spoiled = false;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// For the calls that CUDA deems unsafe during a capture.
bool InvalidatesCapture() {
  if (!capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  return capture_spoiled = true;
}

// A device fault is permanent: every later call reports it.
template <typename Body>
CUresult Do(Body body) {
  if (simulated::DevicesBroken()) return CUDA_ERROR_ILLEGAL_ADDRESS;
  body();
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned /*flags*/) {
  return simulated::DeviceCount() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NO_DEVICE         ? "no simulated device is present"
          : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "a simulated illegal memory access"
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
  *address = reinterpret_cast<CUdeviceptr>(simulated::Allocate(bytes));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *memory = simulated::AllocatePinned(bytes);
  return *memory != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return Do([&] { simulated::Release(Of(address)); });
}

CUresult cuMemFreeHost(void* memory) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return Do([&] { simulated::Release(memory); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Do([&] { simulated::Copy(Of(to), Of(from), bytes, Of(stream)); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  if (flags != CU_STREAM_NON_BLOCKING) simulated::RuleBroken("a stream does not wait for others");
  return Do([&] { *stream = reinterpret_cast<CUstream>(simulated::CreateStream()); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Do([&] { simulated::DestroyStream(Of(stream)); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return Do([&] { simulated::StreamWait(Of(stream), Of(event)); });
}

CUresult cuStreamBeginCapture(CUstream /*stream*/, CUstreamCaptureMode mode) {
  if (mode != CU_STREAM_CAPTURE_MODE_GLOBAL) simulated::RuleBroken("a capture is global");
  capturing = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream /*stream*/, CUgraph* graph) {
  *graph = nullptr;
  capturing = false;
  return capture_spoiled.exchange(false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return Do([&] { *event = reinterpret_cast<CUevent>(simulated::CreateEvent()); });
}

CUresult cuEventDestroy(CUevent event) {
  simulated::DestroyEvent(Of(event));
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return Do([&] { simulated::Record(Of(event), Of(stream)); });
}

CUresult cuEventQuery(CUevent event) {
  if (InvalidatesCapture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (simulated::DevicesBroken()) return CUDA_ERROR_ILLEGAL_ADDRESS;
  return simulated::Passed(Of(event)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
