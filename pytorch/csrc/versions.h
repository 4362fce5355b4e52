// What differs between the versions of PyTorch.
#pragma once

#include <torch/version.h>

#define PLAIT_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 1000 + TORCH_VERSION_MINOR >= (major) * 1000 + (minor))

// The names of c10d::Backend's functions for a single, flat tensor.
#if PLAIT_TORCH_AT_LEAST(2, 14)
#define PLAIT_ALL_GATHER_SINGLE all_gather_single
#define PLAIT_ALL_GATHER_SINGLE_COALESCED all_gather_single_coalesced
#define PLAIT_REDUCE_SCATTER_SINGLE reduce_scatter_single
#define PLAIT_REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_single_coalesced
#define PLAIT_ALL_TO_ALL_SINGLE all_to_all_single
#else
#define PLAIT_ALL_GATHER_SINGLE _allgather_base
#define PLAIT_ALL_GATHER_SINGLE_COALESCED allgather_into_tensor_coalesced
#define PLAIT_REDUCE_SCATTER_SINGLE _reduce_scatter_base
#define PLAIT_REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_tensor_coalesced
#define PLAIT_ALL_TO_ALL_SINGLE alltoall_base
#endif
