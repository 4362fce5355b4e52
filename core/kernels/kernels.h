// Reduction kernels, one set for each instruction set. All sets give the same results.
#pragma once

#include <vector>

#include "core/transport/shm_extension.h"
#include "plait/plugin.h"

namespace plait::core {

struct KernelSet {
  const char* name;
  // The type and reduction must exist. Null if the reduction does not apply to the type.
  plait_reduce_kernel (*find)(plait_type type, plait_reduction reduction);
  // See ShmHost.
  ShmHost::WideKernel (*find_wide)(plait_type type, plait_reduction reduction);
};

// The sets that this processor can run, the fastest first.
std::vector<KernelSet> UsableKernelSets();

// From the fastest set. Null if there is no such kernel.
plait_reduce_kernel FindKernel(plait_type type, plait_reduction reduction);
ShmHost::WideKernel FindWideKernel(plait_type type, plait_reduction reduction);

}  // namespace plait::core
