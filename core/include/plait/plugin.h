/* Plait's interface for backends. C99, with the conventions of plait.h.
 *
 * A plugin is a shared object, libplait_NAME.so, that exports plait_plugin_entry and links nothing
 * of Plait. The least that it must do is send and receive: the core builds every collective from
 * those, and the plugin takes over the ones that it does better.
 *
 * The core validates arguments, owns deadlines and notices dead ranks. It serializes its calls on
 * one group, abort aside, so a plugin needs locks only for what its groups share. Calls come from
 * any thread. Only `open` and, briefly, `close` may block. A plugin is never unloaded, must leave
 * the process as it found it (signal handlers included), and must not exit, abort or throw.
 */
#ifndef PLAIT_PLUGIN_H_
#define PLAIT_PLUGIN_H_

#include <stdint.h>

#include "plait/plait.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Tasks ----------------------------------------------------------------------------------- */

/* What all ranks must agree on in one collective. A self-checking plugin compares these bytes and
 * need not understand them. They can describe a larger operation than the task that has them.
 * Unless the option `check` is "strict", a rank that only sends may leave its comparison until its
 * next collective. */
typedef struct plait_fingerprint {
  uint64_t words[4];
} plait_fingerprint;

#define PLAIT_TASK_SCRATCH_BYTES 128

/* One operation, with the meanings of plait_op. It stays valid until the plugin completes it.
 *
 * The plugin has at most one collective of a group at a time, not counting enqueued ones. It never
 * sees a collective that is empty on every rank (barrier aside), variable counts that disagree, or
 * a transfer to itself. Offsets are never null where there are counts.
 *
 * An on_device plugin gets only its provider's memory, on the group's device, which is selected
 * during every call but abort. It starts a task after all that is on the task's stream. What it
 * reduces is aligned to an element. The ranks' calls may still prove to differ; it is then aborted.
 * Any other plugin gets only host memory. */
typedef struct plait_task {
  uint32_t struct_size;
  plait_kind kind;
  const void* input;
  void* output;
  uint64_t count;
  plait_type type;
  plait_reduction reduction;
  int32_t peer;
  uint32_t tag;
  const uint64_t* input_counts;
  const uint64_t* input_offsets;
  const uint64_t* output_counts;
  const uint64_t* output_offsets;
  double scale; /* 1 if there is none. */
  const plait_memory_provider* provider;
  void* stream;
  int32_t device;
  /* Below 128. Sets the core's transfers apart from the user's. A tagged plugin matches a receive
   * to a send by (peer, channel, tag), first in first out. Any other matches in order by peer. */
  uint32_t channel;
  uint64_t element_bytes;
  const plait_fingerprint* fingerprint; /* Null in a send or receive. */
  void* scratch; /* PLAIT_TASK_SCRATCH_BYTES for the plugin, aligned to 16, not zeroed. */
} plait_task;

/* How a task ended. */
typedef struct plait_outcome {
  uint32_t struct_size;
  plait_status status;
  /* The source of a receive; the rank that disagrees, with PLAIT_ERROR_MISMATCH; or the rank that
   * cannot be reached, with PLAIT_ERROR_PEER_LOST. */
  int32_t peer;
  uint32_t reserved;
  /* Of a receive, the length that was sent. If that exceeds the buffer, the plugin drops what does
   * not fit and reports PLAIT_OK; the core makes it the user's error. */
  uint64_t bytes;
  const char* message;                       /* Optional, with a failure. It is copied. */
  const plait_fingerprint* peer_fingerprint; /* With PLAIT_ERROR_MISMATCH. */
  const plait_fingerprint* own_fingerprint;  /* Likewise, if it was in the previous collective. */
} plait_outcome;

/* ---- What the core offers -------------------------------------------------------------------- */

/* Combines `inputs` in order, divides by `divisor`, multiplies by `scale`, and stores the result in
 * every one of `outputs`. An output may be an input; other overlaps are not allowed. Pass 1 for no
 * divisor or scale. PLAIT_AVERAGE is the sum: its divisor belongs in the last step alone. 16-bit
 * floats are computed in float32, and rounded once, to nearest even. Needs no alignment. */
typedef void (*plait_reduce_kernel)(const void* const* inputs, uint32_t input_count,
                                    void* const* outputs, uint32_t output_count, uint64_t count,
                                    uint32_t divisor, double scale);

typedef int32_t plait_log_level;
enum { PLAIT_LOG_WARNING = 1, PLAIT_LOG_DEBUG = 2 };

/* Lives as long as the process. */
typedef struct plait_host {
  uint32_t struct_size;
  uint16_t abi_major;
  uint16_t abi_minor;
  void (*log)(plait_log_level level, const char* message);
  /* Records why the plugin's function is about to fail, and returns `status`. */
  plait_status (*fail)(plait_status status, const char* message);
  /* Hands a task back: nothing may touch it or its buffers from then on. Call this only from within
   * post, progress, cancel or fail_peer of the task's group. A null outcome means success, and for
   * a receive a full buffer from the task's peer. It does not call the plugin. */
  void (*complete)(const plait_task* task, const plait_outcome* outcome);
  /* Says that a task is on its device stream, under the same rule. Without this, what follows it
   * waits until it is complete. */
  void (*enqueued)(const plait_task* task);
  /* Null if the reduction does not apply to the type. */
  plait_reduce_kernel (*reduce_kernel)(plait_type type, plait_reduction reduction);
  /* Null if there is no such extension. */
  const void* (*extension)(const char* name);
} plait_host;

/* Describes the group being opened, and carries its first messages. Valid during `open`. */
typedef struct plait_setup plait_setup;
struct plait_setup {
  uint32_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t device;      /* For an on_device plugin. */
  const char* address; /* A numeric IP address at which the other ranks reach this one. */
  /* The value of one of the plugin's options: as text, or as a number, bytes, or 0 or 1. */
  const char* (*option_text)(const plait_setup* setup, const char* name);
  uint64_t (*option_number)(const plait_setup* setup, const char* name);
  /* Every rank gives a blob of any length, even 0, and `sink` gets them all, in rank order. */
  plait_status (*allgather)(const plait_setup* setup, const void* blob, uint64_t bytes,
                            plait_sink sink, void* context);
  /* Fails once the deadline has passed or a rank has failed. A plugin that waits for anything but
   * allgather calls this every few milliseconds, and returns its failure as it is. */
  plait_status (*check)(const plait_setup* setup);
};

/* ---- What a plugin offers -------------------------------------------------------------------- */

/* The plugin defines this struct, to hold its state for one group. */
typedef struct plait_transport plait_transport;

/* The library moves data only inside progress, and may still have some to move when every task is
 * complete. The core then goes on calling progress, and sleeping on `arm`, while the group is idle.
 */
#define PLAIT_NEEDS_IDLE_PROGRESS UINT32_C(0x1)
/* For an on_device plugin whose abort can end a peer's task as if it had succeeded. The core then
 * reports success only once the ranks that gave the data have confirmed theirs, on the host. */
#define PLAIT_NEEDS_CONFIRMATION UINT32_C(0x2)

/* Must live as long as the process. Its first three fields are the same in every major version. */
typedef struct plait_plugin {
  uint32_t struct_size;
  uint16_t abi_major; /* PLAIT_ABI_MAJOR */
  uint16_t abi_minor; /* PLAIT_ABI_MINOR */
  const char* name;   /* Lower-case letters, digits and underscores. */
  const char* version;
  uint32_t wire_version; /* Ranks whose wire versions differ cannot form a group. */
  uint32_t needs;        /* PLAIT_NEEDS_ bits. */
  uint64_t capabilities;
  const plait_option* const* options; /* Optional; ends with null. */

  /* Every rank opens the group at the same time, a group of one too. If one fails, the others'
   * allgather and check do. A plugin that has peer isolation and is not self-checking is opened
   * twice: collectives get a transport of their own, so that the core can abort them and spare the
   * user's transfers. */
  plait_status (*open)(const plait_setup* setup, plait_transport** transport);
  /* No task is pending. Sends that have completed must still arrive. If abi_minor is 2 or more, it
   * is also called when the process exits with the group open, after static destructors. */
  void (*close)(plait_transport* transport);
  /* Takes one collective, or sends and receives that must progress together. A task that cannot
   * start is completed with a failure. A send need not complete before its receive is posted. */
  void (*post)(plait_transport* transport, const plait_task* const* tasks, uint64_t count);
  /* Does a bounded amount of work. Returns nonzero if anything happened. */
  int32_t (*progress)(plait_transport* transport);
  /* May be called during another call on the group, and more than once. From then on, progress
   * fails every task, pending or new, with PLAIT_ERROR_ABORTED, as soon as its buffers are free and
   * without any peer's help. */
  void (*abort)(plait_transport* transport);

  /* The rest is optional. */

  /* Fails, with the reason, if the plugin cannot run on this machine. */
  plait_status (*probe)(void);
  /* Whether the plugin runs this collective itself. The answer may depend only on the kind, type,
   * reduction, scale and on what the ranks agree on; not on a "V" form's count.
   * When the question is about the plugin in general, `transport` and the task's pointers are null.
   * A self-checking plugin must support the barrier. */
  int32_t (*supports)(plait_transport* transport, const plait_task* task);
  /* Prepares for sleep. Returns a descriptor that will become readable once progress has work, or
   * -1 if it may have some already. Without this function, or on a device, the core polls, with
   * pauses. */
  int32_t (*arm)(plait_transport* transport);
  /* Completes a pending task with PLAIT_ERROR_ABORTED, if that leaves the group's other transfers
   * intact. Otherwise does nothing. */
  void (*cancel)(plait_transport* transport, const plait_task* task);
  /* As abort, but only for the sends and receives with one peer. Needed for peer isolation. */
  void (*fail_peer)(plait_transport* transport, int32_t peer);
  /* Returns a table that lives as long as the process, or null. Vendors mint their own names. */
  const void* (*extension)(const char* name);
} plait_plugin;

typedef const plait_plugin* (*plait_plugin_entry_function)(const plait_host* host);

/* The one symbol that a plugin exports. It may return null after host->fail. */
PLAIT_EXPORT const plait_plugin* plait_plugin_entry(const plait_host* host);

/* For applications: makes a plugin that is linked into the program available under its name. */
PLAIT_EXPORT plait_status plait_backend_register(plait_plugin_entry_function entry);

/* ---- The host's extension: memory from plait_alloc ------------------------------------------- */

#define PLAIT_SHARED_HEAP_EXTENSION "plait.shared_heap.1"

/* A process's allocations are ranges of one anonymous file. An offset is never used twice. */
typedef struct plait_heap_range {
  uint32_t struct_size;
  uint32_t reserved;
  const void* start;
  uint64_t offset;
  uint64_t bytes;
} plait_heap_range;

typedef struct plait_shared_heap {
  uint32_t struct_size;
  uint32_t reserved;
  /* The file's descriptor, which the core owns; -1 if it cannot be made. */
  int32_t (*descriptor)(void);
  /* Nonzero if the bytes lie within one allocation, which `range` then describes. */
  int32_t (*locate)(const void* memory, uint64_t bytes, plait_heap_range* range);
} plait_shared_heap;

/* ---- A plugin's extension: device memory ----------------------------------------------------- */

/* PLAIT_MEMORY_PROVIDER_EXTENSION. Works without a group, and from any thread. Streams and events
 * are the provider's own handles, and a null stream is the device's default. Allocations, streams
 * and events belong to the selected device. A failure gives its reason through host->fail.
 *
 * Nothing may wait for a stream but the functions that release, and a copy to or from host memory
 * that is not from allocate_host.
 *
 * This extension has run only on simulated devices. If real ones need a change, that will be
 * version 2, beside this one. */
struct plait_memory_provider {
  uint32_t struct_size;
  uint32_t reserved;
  const char* name; /* The kind of device, as PyTorch would name it: "cuda". */
  plait_status (*device_count)(int32_t* count);
  /* These two are for the calling thread. It has device -1 if it has selected none. */
  plait_status (*selected_device)(int32_t* device);
  plait_status (*select_device)(int32_t device);
  plait_status (*allocate)(uint64_t bytes, void** memory); /* Aligned to 256. */
  plait_status (*release)(void* memory);
  /* Ordered on `stream`. Either side may be host memory. */
  plait_status (*copy)(void* to, const void* from, uint64_t bytes, void* stream);
  plait_status (*stream_create)(void** stream); /* It waits for no other stream. */
  plait_status (*stream_destroy)(void* stream);
  plait_status (*stream_wait)(void* stream, void* event);
  plait_status (*event_create)(void** event); /* Never null. */
  plait_status (*event_destroy)(void* event);
  plait_status (*event_record)(void* event, void* stream); /* Replaces any earlier record. */
  plait_status (*event_test)(void* event); /* PLAIT_PENDING until the stream has reached it. */

  /* The rest is optional. */

  /* Names the hardware, for reports. */
  plait_status (*describe)(int32_t device, plait_sink sink, void* context);
  /* Host memory that copies quickly, such as pinned pages. */
  plait_status (*allocate_host)(uint64_t bytes, void** memory);
  plait_status (*release_host)(void* memory);
  /* plait_reduce_kernel with one output, on the device and ordered on `stream`. The buffers are
   * aligned to an element. After PLAIT_ERROR_UNSUPPORTED, the core reduces on the host. */
  plait_status (*reduce)(plait_type type, plait_reduction reduction, const void* const* inputs,
                         uint32_t input_count, void* output, uint64_t count, uint32_t divisor,
                         double scale, void* stream);
};

#ifdef __cplusplus
}
#endif

#endif /* PLAIT_PLUGIN_H_ */
