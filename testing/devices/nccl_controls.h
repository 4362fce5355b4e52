// How a test watches simulated NCCL, and makes it misbehave.
#pragma once

#include <nccl.h>

#include <atomic>

namespace plait::simulated {

struct NcclControls {
  std::atomic<int> version = NCCL_VERSION_CODE;
  // While set, initializing waits, as it does for seconds on a large machine.
  std::atomic<bool> holds_initialization = false;
  // While set, a launch blocks, as it does when CUDA's or NCCL's queue is full.
  std::atomic<bool> holds_launches = false;
  // While set, kernels wait, as they do for a rank that is late.
  std::atomic<bool> holds_kernels = false;
  // While set, destroying waits, as it does for the other ranks of its host.
  std::atomic<bool> holds_destruction = false;
  // What ncclRecv returns.
  std::atomic<ncclResult_t> receive_result = ncclSuccess;
  // If it is an error, kernels end with that, and do nothing.
  std::atomic<ncclResult_t> kernel_result = ncclSuccess;
  // Those kernels hang instead, as they do when the network fails.
  std::atomic<bool> failed_kernels_hang = false;

  std::atomic<int> collectives = 0;
  std::atomic<int> launches = 0;
  std::atomic<int> threads = 0;        // That have launched anything.
  std::atomic<int> communicators = 0;  // How many exist.
  std::atomic<int> aborts = 0;
};

[[gnu::visibility("default")]] NcclControls& Nccl();

}  // namespace plait::simulated
