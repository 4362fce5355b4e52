// What simulated CUDA offers beyond the driver's own calls: to simulated NCCL, and to tests.
#pragma once

#include <cuda.h>

#include <atomic>
#include <functional>
#include <memory>

#include "testing/devices/hardware.h"

#pragma GCC visibility push(default)

namespace plait::simulated {

struct CudaControls {
  std::atomic<int> architecture = 9;

  // How often the process has made each call.
  std::atomic<int> event_creations = 0;
  std::atomic<int> event_records = 0;
  std::atomic<int> allocations = 0;  // Of device or pinned memory.
  std::atomic<int> frees = 0;        // Each waits for the whole device.
  std::atomic<int> copies = 0;
  std::atomic<int> stream_waits = 0;
};

CudaControls& Cuda();
// How often the calling thread has tested an event.
int& EventQueries();

// Puts work on a stream. `issue` gets that stream at once or, in a capture, one for each replay.
CUresult Enqueue(CUstream stream, const std::function<void(Stream*)>& issue);
// Zero if the stream is not being captured.
uint64_t CaptureId(CUstream stream);
// As cudaUserObject: `object` lives until the graph that is being captured is destroyed.
void KeepWithGraph(CUstream stream, std::shared_ptr<void> object);

}  // namespace plait::simulated

#pragma GCC visibility pop
