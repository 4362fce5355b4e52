#include "plugins/nccl/provider.h"

#include <array>
#include <atomic>
#include <cstring>
#include <span>

#include "plugins/boundary/host.h"
#include "plugins/nccl/library.h"

namespace plait::nccl {
namespace {

template <typename Call>
plait_status Try(const char* what, Call call) {
  return plugin::Guard([&] {
    LoadCuda();
    const RelaxedCaptureMode relaxed;
    Check(call(), what);
  });
}

CUdeviceptr Address(const void* memory) { return reinterpret_cast<CUdeviceptr>(memory); }
CUevent Event(void* event) { return static_cast<CUevent>(event); }

CUresult Selected(int32_t* device) {
  CUcontext context = nullptr;
  *device = -1;
  const CUresult result = lib.cuCtxGetCurrent(&context);
  return context != nullptr ? lib.cuCtxGetDevice(device) : result;
}

// The primary context is the one that CUDA's runtime, and so PyTorch, uses.
CUresult Select(int32_t number) {
  static std::array<std::atomic<CUcontext>, 256> contexts{};
  if (number < 0 || number >= std::ssize(contexts)) return CUDA_ERROR_INVALID_DEVICE;
  CUcontext context = contexts[number];
  if (context == nullptr) {
    CUdevice device{};
    Check(lib.cuDeviceGet(&device, number), "find the device");
    Check(lib.cuDevicePrimaryCtxRetain(&context, device), "start the device");
    contexts[number] = context;
  }
  return lib.cuCtxSetCurrent(context);
}

CUresult Describe(int32_t number, plait_sink sink, void* context) {
  CUdevice device{};
  Check(lib.cuDeviceGet(&device, number), "find the device");
  std::array<char, 256> name{};
  const CUresult result = lib.cuDeviceGetName(name.data(), name.size() - 1, device);
  if (result == CUDA_SUCCESS) sink(context, name.data(), std::strlen(name.data()));
  return result;
}

struct Capture {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  const CUgraphNode* last_nodes = nullptr;
  size_t count = 0;
};

Capture CaptureOf(void* stream) {
  Capture found;
  Check(lib.get_capture_info(StreamOf(stream), &found.status, &found.id, &found.graph,
                             &found.last_nodes, &found.count),
        "tell whether a stream is being captured");
  if (found.status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    throw Error(PLAIT_ERROR_INVALID, "an earlier error has invalidated the stream's capture");
  }
  return found;
}

CUresult WatchCapture(void* stream, void* event, uint32_t* flag, CUgraphNode& node) {
  const Capture capture = CaptureOf(stream);
  if (node != nullptr) {
    for (const CUgraphNode& last : std::span(capture.last_nodes, capture.count)) {
      // It refuses an edge that is already there.
      const CUresult result = lib.add_dependencies(capture.graph, &last, &node, 1);
      if (result != CUDA_SUCCESS && result != CUDA_ERROR_INVALID_VALUE) return result;
    }
    return CUDA_SUCCESS;
  }
  CUcontext context = nullptr;
  Check(lib.cuCtxGetCurrent(&context), "tell the device");
  const CUDA_MEMSET_NODE_PARAMS set{
      .dst = Address(flag), .value = 1, .elementSize = sizeof(*flag), .width = 1, .height = 1};
  Check(lib.cuGraphAddMemsetNode(&node, capture.graph, capture.last_nodes, capture.count, &set,
                                 context),
        "add a node to the graph");
  CUgraphNode record = nullptr;
  return lib.cuGraphAddEventRecordNode(&record, capture.graph, &node, 1, Event(event));
}

plait_status TestEvent(void* event) {
  const RelaxedCaptureMode relaxed;
  const CUresult result = lib.cuEventQuery(Event(event));
  if (result == CUDA_ERROR_NOT_READY) return PLAIT_PENDING;
  return Try("finish a stream's work", [&] { return result; });
}

}  // namespace

constexpr plait_memory_provider kProvider{
    .struct_size = sizeof(plait_memory_provider),
    .name = "cuda",
    .device_count =
        [](int32_t* count) {
          return Try("count the GPUs", [&] { return lib.cuDeviceGetCount(count); });
        },
    .selected_device =
        [](int32_t* device) {
          return plugin::Guard([&] {
            LoadCuda();
            Check(Selected(device), "tell the device");
          });
        },
    .select_device =
        [](int32_t device) { return Try("select the device", [&] { return Select(device); }); },
    .allocate =
        [](uint64_t bytes, void** memory) {
          return Try("allocate", [&] {
            CUdeviceptr address = 0;
            const CUresult result = bytes != 0 ? lib.cuMemAlloc(&address, bytes) : CUDA_SUCCESS;
            std::memcpy(static_cast<void*>(memory), &address, sizeof(address));
            return result;
          });
        },
    .release =
        [](void* memory) { return Try("free", [&] { return lib.cuMemFree(Address(memory)); }); },
    .copy =
        [](void* to, const void* from, uint64_t bytes, void* stream) {
          return Try("copy", [&] {
            return lib.cuMemcpyAsync(Address(to), Address(from), bytes, StreamOf(stream));
          });
        },
    .stream_create =
        [](void** stream) {
          return Try("make a stream", [&] {
            return lib.cuStreamCreate(reinterpret_cast<CUstream*>(stream), CU_STREAM_NON_BLOCKING);
          });
        },
    .stream_destroy =
        [](void* stream) {
          return Try("destroy a stream", [&] { return lib.cuStreamDestroy(StreamOf(stream)); });
        },
    .stream_wait =
        [](void* stream, void* event) {
          return Try("order two streams",
                     [&] { return lib.cuStreamWaitEvent(StreamOf(stream), Event(event), 0); });
        },
    .event_create =
        [](void** event) {
          return Try("make an event", [&] {
            return lib.cuEventCreate(reinterpret_cast<CUevent*>(event), CU_EVENT_DISABLE_TIMING);
          });
        },
    .event_destroy =
        [](void* event) {
          return Try("destroy an event", [&] { return lib.cuEventDestroy(Event(event)); });
        },
    .event_record =
        [](void* event, void* stream) {
          return Try("record an event",
                     [&] { return lib.cuEventRecord(Event(event), StreamOf(stream)); });
        },
    .event_test = TestEvent,
    .describe =
        [](int32_t device, plait_sink sink, void* context) {
          return Try("name the device", [&] { return Describe(device, sink, context); });
        },
    .allocate_host =
        [](uint64_t bytes, void** memory) {
          return Try("pin host memory",
                     [&] { return lib.cuMemHostAlloc(memory, bytes, CU_MEMHOSTALLOC_PORTABLE); });
        },
    .release_host =
        [](void* memory) {
          return Try("free host memory", [&] { return lib.cuMemFreeHost(memory); });
        },
    .stream_capture =
        [](void* stream, uint64_t* capture) {
          return plugin::Guard([&] {
            LoadCuda();
            const Capture found = CaptureOf(stream);
            *capture = found.status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? found.id + 1 : 0;
          });
        },
    .capture_watch =
        [](void* stream, void* event, uint32_t* flag, void** node) {
          return Try("add a node to the graph", [&] {
            return WatchCapture(stream, event, flag, *reinterpret_cast<CUgraphNode*>(node));
          });
        },
};

}  // namespace plait::nccl
