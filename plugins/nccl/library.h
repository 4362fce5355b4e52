// The functions of CUDA's driver and of NCCL. They are looked up at run time, so that the plugin
// loads on any machine, and shares whichever NCCL the process already has. It uses the driver and
// not the runtime, which every toolkit names differently.
#pragma once

#include <cuda.h>
#include <nccl.h>

#include <string>

namespace plait::nccl {

#define PLAIT_CUDA_FUNCTIONS(F) \
  F(cuCtxGetCurrent)            \
  F(cuCtxGetDevice)             \
  F(cuCtxSetCurrent)            \
  F(cuDeviceGet)                \
  F(cuDeviceGetAttribute)       \
  F(cuDeviceGetCount)           \
  F(cuDeviceGetName)            \
  F(cuDevicePrimaryCtxRetain)   \
  F(cuEventCreate)              \
  F(cuEventDestroy)             \
  F(cuEventQuery)               \
  F(cuEventRecord)              \
  F(cuGetErrorString)           \
  F(cuGraphAddEventRecordNode)  \
  F(cuGraphAddMemsetNode)       \
  F(cuInit)                     \
  F(cuLaunchKernel)             \
  F(cuMemAlloc)                 \
  F(cuMemFree)                  \
  F(cuMemFreeHost)              \
  F(cuMemHostAlloc)             \
  F(cuMemcpyAsync)              \
  F(cuModuleGetFunction)        \
  F(cuModuleLoadData)           \
  F(cuStreamCreate)             \
  F(cuStreamDestroy)            \
  F(cuStreamWaitEvent)          \
  F(cuThreadExchangeStreamCaptureMode)

#define PLAIT_NCCL_FUNCTIONS(F) \
  F(ncclAllGather)              \
  F(ncclAllReduce)              \
  F(ncclBroadcast)              \
  F(ncclCommAbort)              \
  F(ncclCommDestroy)            \
  F(ncclCommFinalize)           \
  F(ncclCommGetAsyncError)      \
  F(ncclCommInitRankConfig)     \
  F(ncclGetErrorString)         \
  F(ncclGetLastError)           \
  F(ncclGetUniqueId)            \
  F(ncclGroupEnd)               \
  F(ncclGroupStart)             \
  F(ncclRecv)                   \
  F(ncclRedOpCreatePreMulSum)   \
  F(ncclRedOpDestroy)           \
  F(ncclReduce)                 \
  F(ncclReduceScatter)          \
  F(ncclSend)

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name.
#define PLAIT_DECLARE(name) decltype(&::name) name;
  PLAIT_CUDA_FUNCTIONS(PLAIT_DECLARE)
  PLAIT_NCCL_FUNCTIONS(PLAIT_DECLARE)
#undef PLAIT_DECLARE
  // CUDA 13's header gives these two names to later versions, which CUDA 12.0's driver lacks.
  CUresult (*get_capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t* id, CUgraph*,
                               const CUgraphNode** last_nodes, size_t* count);
  CUresult (*add_dependencies)(CUgraph, const CUgraphNode* from, const CUgraphNode* to, size_t);
  int nccl_version;
  // Null before NCCL 2.28, whose header may not be the one here.
  decltype(&::ncclAllGather) alltoall;
  decltype(&::ncclBroadcast) gather;
  decltype(&::ncclBroadcast) scatter;
};

// Each half is valid once its function below has returned.
inline Library lib{};

// Thread-safe. They throw, with the reason, if the library cannot be used.
void LoadCuda();
void LoadNccl();

// While any thread captures a graph in CUDA's default mode, querying an event or allocating is an
// error that also invalidates the capture. This lifts that rule for its thread. CUDA must be
// loaded.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { lib.cuThreadExchangeStreamCaptureMode(&other_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { lib.cuThreadExchangeStreamCaptureMode(&other_); }

 private:
  CUstreamCaptureMode other_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// 22809 is "2.28.9".
std::string VersionText(int version);

// Throws for a stream that cannot be used from any thread.
CUstream StreamOf(void* stream);

// These throw unless the call succeeded.
void Check(CUresult result, const char* what);
void Check(ncclResult_t result, const char* what);

}  // namespace plait::nccl
