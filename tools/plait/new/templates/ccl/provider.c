/* The memory provider: all that the core, the suite and the benchmark know of the devices. */
#include <string.h>

#include "backend.h"

static plait_status device_count(int32_t* count) { return check(cclGetDeviceCount(count)); }
static plait_status selected_device(int32_t* device) { return check(cclGetDevice(device)); }
static plait_status select_device(int32_t device) { return check(cclSetDevice(device)); }

static plait_status describe(int32_t device, plait_sink sink, void* context) {
  const char* name = cclGetDeviceName(device);
  sink(context, name, strlen(name));
  return PLAIT_OK;
}

static plait_status allocate(uint64_t bytes, void** memory) {
  return check(cclMalloc(memory, bytes));
}

static plait_status allocate_host(uint64_t bytes, void** memory) {
  return check(cclMallocHost(memory, bytes));
}

static plait_status release(void* memory) { return check(cclFree(memory)); }

static plait_status copy(void* to, const void* from, uint64_t bytes, void* stream) {
  return check(cclMemcpyAsync(to, from, bytes, stream));
}

static plait_status stream_create(void** stream) { return check(cclStreamCreate(stream)); }
static plait_status stream_destroy(void* stream) { return check(cclStreamDestroy(stream)); }

static plait_status stream_wait(void* stream, void* event) {
  return check(cclStreamWaitEvent(stream, event));
}

static plait_status event_create(void** event) { return check(cclEventCreate(event)); }
static plait_status event_destroy(void* event) { return check(cclEventDestroy(event)); }

static plait_status event_record(void* event, void* stream) {
  return check(cclEventRecord(event, stream));
}

static plait_status event_test(void* event) {
  const cclResult result = cclEventQuery(event);
  return result == cclInProgress ? PLAIT_PENDING : check(result);
}

/* With `reduce` too, the reductions that the library lacks would stay on the device. */
const plait_memory_provider provider = {
    .struct_size = sizeof(plait_memory_provider),
    .name = "example", /* Make this your PyTorch device type. */
    .device_count = device_count,
    .selected_device = selected_device,
    .select_device = select_device,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_wait = stream_wait,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_test = event_test,
    .describe = describe,
    .allocate_host = allocate_host,
    .release_host = release,
};
