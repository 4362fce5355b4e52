#include "plugins/nccl/booleans.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

namespace plait::nccl {
namespace {

// As PTX, which the driver compiles, so that building Plait takes no CUDA compiler.
constexpr const char* kSource = R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry plait_normalize_bools(.param .u64 data, .param .u64 count) {
  .reg .pred %done, %large;
  .reg .b16 %value;
  .reg .b32 %block, %blocks, %thread, %threads;
  .reg .b64 %at, %end, %offset, %stride;
  ld.param.u64 %at, [data];
  ld.param.u64 %end, [count];
  add.u64 %end, %end, %at;
  mov.u32 %block, %ctaid.x;
  mov.u32 %blocks, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  mad.lo.u32 %thread, %block, %threads, %thread;
  cvt.u64.u32 %offset, %thread;
  add.u64 %at, %at, %offset;
  mul.wide.u32 %stride, %blocks, %threads;
NEXT:
  setp.ge.u64 %done, %at, %end;
  @%done ret;
  ld.u8 %value, [%at];
  setp.gt.u16 %large, %value, 1;
  mov.u16 %value, 1;
  @%large st.u8 [%at], %value;
  add.u64 %at, %at, %stride;
  bra NEXT;
}
)";

CUfunction KernelOfThisDevice() {
  static std::mutex mutex;
  static auto* const kernels = new std::map<CUcontext, CUfunction>;
  CUcontext context = nullptr;
  Check(lib.cuCtxGetCurrent(&context), "tell the device");
  const std::lock_guard lock(mutex);
  CUfunction& kernel = (*kernels)[context];
  if (kernel != nullptr) return kernel;
  CUmodule module = nullptr;
  Check(lib.cuModuleLoadData(&module, kSource), "compile the kernel for bools");
  Check(lib.cuModuleGetFunction(&kernel, module, "plait_normalize_bools"), "find a kernel");
  return kernel;
}

}  // namespace

void NormalizeBools(void* data, uint64_t count, CUstream stream) {
  constexpr unsigned kThreads = 256;
  const auto blocks = static_cast<unsigned>(std::min<uint64_t>(count / kThreads + 1, 4096));
  std::array<void*, 2> arguments{static_cast<void*>(&data), &count};
  Check(lib.cuLaunchKernel(KernelOfThisDevice(), blocks, 1, 1, kThreads, 1, 1, 0, stream,
                           arguments.data(), nullptr),
        "launch a kernel");
}

}  // namespace plait::nccl
