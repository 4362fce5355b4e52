// The plugin's one kernel. NCCL reduces bools as bytes, so a result may be any nonzero value.
#pragma once

#include <cstdint>

#include "plugins/nccl/library.h"

namespace plait::nccl {

// Makes each nonzero byte 1. The first call on a device may wait for that device's kernels.
void NormalizeBools(void* data, uint64_t count, CUstream stream);

}  // namespace plait::nccl
