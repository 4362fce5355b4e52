/* A backend over an NCCL-like library: ordered sends and receives, and one native collective, all
 * on the caller's stream. The core builds everything else from these. */
#define _POSIX_C_SOURCE 200809L /* NOLINT: nanosleep. */

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "backend.h"

const plait_host* host;

/* In a task's scratch space, until its stream has passed it. */
typedef struct Launch {
  struct Launch* next;
  const plait_task* task;
  cclEvent passed;
} Launch;

struct plait_transport {
  cclComm* comm;
  Launch* oldest;
  Launch** end;
  int aborted; /* Another thread may set it. */
};

static void finish(plait_transport* self, const plait_task* task, cclResult result) {
  const int aborted = __atomic_load_n(&self->aborted, __ATOMIC_SEQ_CST);
  const plait_outcome failure = {.struct_size = sizeof(plait_outcome),
                                 .status = aborted ? PLAIT_ERROR_ABORTED : PLAIT_ERROR_SYSTEM,
                                 .message = cclGetErrorString(result)};
  host->complete(task, result == cclSuccess ? NULL : &failure);
}

/* Add your library's collectives here and in `call`. */
static int32_t plugin_supports(plait_transport* self, const plait_task* task) {
  (void)self;
  return task->kind == PLAIT_ALLREDUCE && task->type == PLAIT_FLOAT32 &&
         task->reduction == PLAIT_SUM && task->scale == 1;
}

static cclResult call(cclComm* comm, const plait_task* task) {
  const size_t bytes = task->count * task->element_bytes;
  switch (task->kind) {
    case PLAIT_SEND:
      return cclSend(task->input, bytes, task->peer, comm, task->stream);
    case PLAIT_RECV:
      return cclRecv(task->output, bytes, task->peer, comm, task->stream);
    default:
      return cclAllReduceFloatSum(task->input, task->output, task->count, comm, task->stream);
  }
}

/* Keeps the task until its stream has passed it, since a kernel has its buffers until then. */
static void follow(plait_transport* self, const plait_task* task) {
  Launch* launch = task->scratch;
  *launch = (Launch){.task = task};
  cclResult result = cclEventCreate(&launch->passed);
  if (result == cclSuccess) result = cclEventRecord(launch->passed, task->stream);
  if (result != cclSuccess) { /* The stream is broken, and runs nothing. */
    if (launch->passed) cclEventDestroy(launch->passed);
    cclCommAbort(self->comm);
    finish(self, task, result);
    return;
  }
  *self->end = launch;
  self->end = &launch->next;
  if (cclCommGetState(self->comm) == cclSuccess) host->enqueued(task);
}

static void plugin_post(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  cclResult result = cclSuccess;
  for (uint64_t i = 0; i < count && result == cclSuccess; ++i) result = call(self->comm, tasks[i]);
  if (cclGroupEnd(self->comm) != cclSuccess || result != cclSuccess) cclCommAbort(self->comm);
  for (uint64_t i = 0; i < count; ++i) follow(self, tasks[i]);
}

static int32_t plugin_progress(plait_transport* self) {
  int32_t moved = 0;
  for (Launch* launch; (launch = self->oldest) != NULL; moved = 1) {
    const cclResult result = cclEventQuery(launch->passed);
    if (result == cclInProgress) break;
    cclEventDestroy(launch->passed);
    self->oldest = launch->next;
    if (!self->oldest) self->end = &self->oldest;
    /* A kernel also ends when the library gives up. */
    finish(self, launch->task, result == cclSuccess ? cclCommGetState(self->comm) : result);
  }
  return moved;
}

static void plugin_abort(plait_transport* self) {
  __atomic_store_n(&self->aborted, 1, __ATOMIC_SEQ_CST);
  cclCommAbort(self->comm);
}

static void plugin_close(plait_transport* self) {
  cclCommDestroy(self->comm);
  free(self);
}

/* Rank 0 alone gives a blob. */
static void take_id(void* id, const void* blob, uint64_t bytes) {
  if (bytes == sizeof(cclUniqueId)) memcpy(id, blob, bytes);
}

/* Waits for the library, for as long as the core says that the group can still be created. */
static plait_status await_peers(const plait_setup* setup, cclComm* comm) {
  const struct timespec pause = {.tv_nsec = 1000000};
  for (;;) {
    const cclResult state = cclCommGetState(comm);
    if (state != cclInProgress) return check(state);
    const plait_status status = setup->check(setup);
    if (status != PLAIT_OK) return status;
    nanosleep(&pause, NULL);
  }
}

static plait_status plugin_open(const plait_setup* setup, plait_transport** transport) {
  cclUniqueId id = {{0}};
  cclComm* comm = NULL;
  plait_status status = setup->rank == 0 ? check(cclGetUniqueId(&id)) : PLAIT_OK;
  if (status == PLAIT_OK) {
    status = setup->allgather(setup, &id, setup->rank == 0 ? sizeof(id) : 0, take_id, &id);
  }
  if (status == PLAIT_OK) status = check(cclCommInit(&comm, setup->size, id, setup->rank));
  if (status != PLAIT_OK) return status;

  plait_transport* self = malloc(sizeof(plait_transport));
  status = self ? await_peers(setup, comm) : check(cclOutOfMemory);
  if (status != PLAIT_OK) {
    cclCommAbort(comm);
    cclCommDestroy(comm);
    free(self);
    return status;
  }
  *self = (plait_transport){.comm = comm, .end = &self->oldest};
  *transport = self;
  return PLAIT_OK;
}

static plait_status plugin_probe(void) {
  int count = 0;
  if (cclGetDeviceCount(&count) == cclSuccess && count > 0) return PLAIT_OK;
  return host->fail(PLAIT_ERROR_UNAVAILABLE, "this machine has no device");
}

static const void* plugin_extension(const char* name) {
  return strcmp(name, PLAIT_MEMORY_PROVIDER_EXTENSION) == 0 ? &provider : NULL;
}

const plait_plugin* plait_plugin_entry(const plait_host* table) {
  static const plait_plugin plugin = {
      .struct_size = sizeof(plait_plugin),
      .abi_major = PLAIT_ABI_MAJOR,
      .abi_minor = PLAIT_ABI_MINOR,
      .name = "example",
      .version = "0.1.0",
      .wire_version = 1,
      .needs = PLAIT_NEEDS_CONFIRMATION, /* See cclCommAbort. */
      /* Keep those that hold for your library. */
      .capabilities = PLAIT_CAPABILITY_ON_DEVICE | PLAIT_CAPABILITY_NAN_WINS |
                      PLAIT_CAPABILITY_REPRODUCIBLE | PLAIT_CAPABILITY_SUBNORMALS |
                      PLAIT_CAPABILITY_CLOSE_ON_EXEC,
      .open = plugin_open,
      .close = plugin_close,
      .post = plugin_post,
      .progress = plugin_progress,
      .abort = plugin_abort,
      .probe = plugin_probe,
      .supports = plugin_supports,
      .extension = plugin_extension,
  };
  host = table;
  return &plugin;
}
