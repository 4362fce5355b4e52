#include "core/kernels/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "core/operation/traits.h"

namespace plait::core {

// Each is vector_kernels.cc, compiled for one instruction set.
plait_reduce_kernel FindPortable(plait_type type, plait_reduction reduction);
plait_reduce_kernel FindAvx2(plait_type type, plait_reduction reduction);
plait_reduce_kernel FindAvx512(plait_type type, plait_reduction reduction);
ShmHost::WideKernel FindWidePortable(plait_type type, plait_reduction reduction);
ShmHost::WideKernel FindWideAvx2(plait_type type, plait_reduction reduction);
ShmHost::WideKernel FindWideAvx512(plait_type type, plait_reduction reduction);

std::vector<KernelSet> UsableKernelSets() {
  std::vector<KernelSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // VBMI2 rules out the first AVX-512 processors, which lower their clock to run it.
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vbmi2")) {
    sets.push_back({"avx512", FindAvx512, FindWideAvx512});
  }
  // Not every compiler's builtin knows F16C.
  unsigned features = 0;
  unsigned unused = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (__builtin_cpu_supports("avx2") && (features & bit_F16C) != 0) {
    sets.push_back({"avx2", FindAvx2, FindWideAvx2});
  }
#endif
  sets.push_back({"portable", FindPortable, FindWidePortable});
  return sets;
}

namespace {

// Chosen as the library loads, since a plugin that asks for a kernel cannot be told of a failure.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a few bytes.
const KernelSet kFastest = UsableKernelSets().front();

}  // namespace

plait_reduce_kernel FindKernel(plait_type type, plait_reduction reduction) {
  return Has(kTypes, type) && Has(kReductions, reduction) ? kFastest.find(type, reduction)
                                                          : nullptr;
}

ShmHost::WideKernel FindWideKernel(plait_type type, plait_reduction reduction) {
  return kFastest.find_wide(type, reduction);
}

}  // namespace plait::core
