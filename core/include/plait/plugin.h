/* Plait's interface for backends. C99, with the conventions of plait.h.
 *
 * A plugin is a shared object, libplait_NAME.so. The least that it must do is send and receive: the
 * core builds every collective from those, and the plugin takes over the ones that it does better.
 * Each rule here ends with the requirements that `plait conform` tests it under, as in (PLG-1).
 *
 * It exports only plait_plugin_entry, and links nothing of Plait (PLG-1). It is never unloaded, and
 * must not exit, abort or throw; any test fails if it does.
 *
 * The core validates arguments, owns deadlines and notices dead ranks, so a plugin has no timeout
 * of its own: a task waits for as long as its peer is late (SIL-6). The core serializes its calls
 * on one group, abort aside, so a plugin needs locks only for what its groups share. Calls come
 * from any thread, and groups may be opened and used at once, in a different order on each rank
 * (GRP-6, REQ-7, REQ-8). Only `open` and, briefly, `close` may block (PLG-9, REQ-1). The
 * application may fork, and its child never calls the plugin (DTH-5). A stranger who connects to a
 * host plugin's listener and stays silent must hold nothing up (TRU-1).
 *
 * Each call must leave the process and the calling thread as it found them, from loading to `close`
 * (PRC-5). That binds the plugin's libraries too, and covers:
 * - signal handlers, blocked and pending signals, the signal stack and interval timers (GRP-10);
 * - floating-point control: rounding, flush-to-zero, denormals-are-zero and traps (PRC-1);
 * - the kernel's settings, such as affinity, scheduling, memory policy and locking, resource
 *   limits, names, ids and the children that wait() returns (PRC-2);
 * - the environment, working directory, umask, locale, rand(), and the settings of stdio and the
 *   C++ runtime (PRC-3);
 * - the application's descriptors: nothing is written to standard output (PRC-4).
 * Its own descriptors are close-on-exec if it declares close_on_exec (PRC-6).
 *
 * A plugin that keeps these rules also passes what the core builds on it: groups (GRP-3 to GRP-5,
 * GRP-8, GRP-11, TRU-2), requests (P2P-9, REQ-2, REQ-4 to REQ-6), deadlines (SIL-1, SIL-2, SIL-4,
 * SIL-5), deaths and recovery (DTH-1, DTH-2, DTH-8, REC-2 to REC-5), staging (DEV-4, DEV-6 to
 * DEV-8), training (DDP-1 to DDP-4), RPC (RPC-1 to RPC-5, CTX-1 to CTX-3) and growth (GRW-1 to
 * GRW-6). For that, `open` must work among processes that have opened other groups before, or none.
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
 * need not understand them. They can describe a larger operation than the task that has them. If
 * any bit differs, the task fails with PLAIT_ERROR_MISMATCH on every rank (PLG-16, DIS-1 to DIS-7).
 * Unless the option `check` is "strict", a rank that only sends may leave its comparison until its
 * next collective (DIS-1). */
typedef struct plait_fingerprint {
  uint64_t words[4];
} plait_fingerprint;

#define PLAIT_TASK_SCRATCH_BYTES 128

/* One operation, with the meanings of plait_op. It stays valid until the plugin completes it. The
 * plugin does not change it (PLG-6).
 *
 * Data. A barrier ends only after every rank has posted it (COL-1). Every other operation gives
 * what plait.h describes, at every size and with any combination of arguments (COL-2 to COL-9,
 * COL-13, P2P-1): for any root (COL-10), in place (COL-11), and with blocks at any offsets, whose
 * gaps are not written (COL-12). Data that is only moved keeps its bits (NUM-1). A count has 64
 * bits (EDG-4, P2P-11). An empty buffer is null, and an empty send must still be matched (EDG-1).
 *
 * Buffers. Host buffers need no alignment (EDG-2), and may be from plait_alloc on any of the ranks
 * (EDG-3). Not one byte outside a buffer may be read or written, since the next page may be
 * inaccessible (EDG-5). Unless the task is in place, its input is never written, even for a moment:
 * it may be read-only (EDG-6).
 *
 * Reductions. Those that the plugin runs follow plait_reduction in plait.h (NUM-2 to NUM-4), and
 * then apply `scale` (NUM-6). Every rank gets the same bits, except for which NaN, within the error
 * bound of docs/api.md (NUM-7). Narrow floats round to nearest even (NUM-9, NUM-13), and a float16
 * average is right even if its sum would overflow (NUM-10). Infinities, overflow, NaN in sums and
 * products, and the sign of zero follow IEEE 754; but either zero may come of a scale, an average,
 * or a min or max of both zeros (NUM-12). Three promises hold only if their capability is declared:
 * - nan_wins: NaN wins min and max (NUM-5);
 * - reproducible: bits repeat, whatever the group, allocator or alignment (NUM-8);
 * - subnormals: no subnormal input or result is flushed to zero (NUM-11).
 *
 * Matching. A tagged plugin matches a receive to a send by peer, channel and tag, with every bit of
 * each (P2P-3, P2P-5, PLG-8), first in first out (P2P-2). An unmatched task holds up nothing
 * else (P2P-4). With any_source, a receive's peer may be PLAIT_ANY_SOURCE, and each sender's order
 * is kept (P2P-8). A plugin that is not tagged gets one batch at a time, and matches in order by
 * peer, with equal lengths. The core refuses what needs an undeclared capability (P2P-10).
 *
 * Age and depth. There is no limit on a group's number of collectives, messages, tags or bytes
 * (AGE-1 to AGE-3), and what the plugin holds must not grow with those (AGE-4). Thousands of tasks
 * may wait for a late rank, on either side (AGE-5, AGE-6). A process may have hundreds of groups in
 * turn and dozens at once, and no message passes between them (AGE-7, AGE-10). Once a task is
 * complete, its buffers may be unmapped and their addresses used for other memory, so a cache of
 * registrations cannot go by the address alone (AGE-8).
 *
 * The plugin has at most one collective of a group at a time, not counting enqueued ones. It never
 * sees a collective that is empty on every rank (barrier aside), variable counts that disagree, or
 * a send to itself. Offsets are never null where there are counts.
 *
 * An on_device plugin gets only its provider's memory, on the group's device, which is selected
 * during every call but abort (DEV-5). It starts a task after all that is on the task's stream
 * (DEV-2). What it reduces is aligned to an element. The ranks' calls may still prove to differ; it
 * is then aborted. Any other plugin gets only host memory.
 *
 * An on_device plugin that is not tagged is opened again for each pair of ranks between which the
 * user sends, so that one peer holds up no other (DEV-9). With the capability `coalescing`, one
 * post may have several collectives of one stream, the same on every rank (DEV-10). */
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
  uint32_t channel; /* Below 128. Sets the core's messages apart from the user's. */
  uint64_t element_bytes;
  const plait_fingerprint* fingerprint; /* Null in a send or receive. */
  /* PLAIT_TASK_SCRATCH_BYTES for the plugin, and no more; aligned to 16, not zeroed (PLG-6). */
  void* scratch;
  /* Nonzero if `stream` is being captured, which only a plugin with the capability `capture` sees.
   * It puts the task into the graph, and completes it without waiting for any replay. Since ABI
   * 1.4. */
  uint64_t capture;
} plait_task;

/* How a task ended. Its status is one of plait.h's, and not PLAIT_PENDING (PLG-5).
 *
 * A plugin need not notice that a peer has died, aborted or closed. If it does, it fails the tasks
 * that need that peer with PLAIT_ERROR_PEER_LOST; an on_device plugin may give PLAIT_ERROR_SYSTEM,
 * or -1 for the peer (PLG-17). Messages that had arrived whole can still be received (DTH-4). */
typedef struct plait_outcome {
  uint32_t struct_size;
  plait_status status;
  /* The source of a receive; the rank that disagrees, with PLAIT_ERROR_MISMATCH; or the rank that
   * cannot be reached, with PLAIT_ERROR_PEER_LOST. */
  int32_t peer;
  uint32_t reserved;
  /* Of a receive, the length that was sent. If that exceeds the buffer, the plugin drops what does
   * not fit and reports PLAIT_OK; the core makes it the user's error (PLG-7, P2P-7). If it is less,
   * the rest of the buffer is not written (P2P-6). */
  uint64_t bytes;
  const char* message;                       /* Optional, with a failure. It is copied. */
  const plait_fingerprint* peer_fingerprint; /* With PLAIT_ERROR_MISMATCH. */
  const plait_fingerprint* own_fingerprint;  /* Likewise, if it was in the previous collective. */
} plait_outcome;

/* ---- What the core offers -------------------------------------------------------------------- */

/* Combines `inputs` in order, divides by `divisor`, multiplies by `scale`, and stores the result in
 * every one of `outputs`. An output may be an input; other overlaps are not allowed. Pass 1 for no
 * divisor or scale. PLAIT_AVERAGE is the sum: its divisor belongs in the last step alone. Narrower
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
  /* Records why the plugin's function is about to fail, and returns `status`. A function that
   * fails for a reason of its own calls this (PLG-4, PLG-18). */
  plait_status (*fail)(plait_status status, const char* message);
  /* Hands a task back. Call this exactly once for each, and only from within post, progress, cancel
   * or fail_peer of the task's group (PLG-5). The output is written by then. From then on nothing
   * may read or write the task, its scratch space or its buffers (PLG-6, REQ-3), not even a peer
   * that was stopped and resumes. Such a peer may still write plait_alloc memory, but must not
   * succeed on what it reads there (SIL-3). A null outcome means success, and for a receive a full
   * buffer from the task's peer. It does not call the plugin. */
  void (*complete)(const plait_task* task, const plait_outcome* outcome);
  /* Says that a task is on its device stream, so that later work there sees its result and may
   * reuse its buffers (DEV-3). Call it at most once, and only where `complete` may be called
   * (PLG-5). Without this, what follows the task waits until it is complete. */
  void (*enqueued)(const plait_task* task);
  /* Null if the reduction does not apply to the type. */
  plait_reduce_kernel (*reduce_kernel)(plait_type type, plait_reduction reduction);
  /* Null if there is no such extension. */
  const void* (*extension)(const char* name);
  /* For an on_device plugin whose library has failed while its kernels still hold their streams.
   * Says so of its oldest pending task, where `complete` may be called. The plugin keeps its tasks
   * until the core aborts it. The core can thus tell the application before later work sees
   * undefined data. Since ABI 1.4. */
  void (*failing)(const plait_task* task, const plait_outcome* outcome);
} plait_host;

/* Describes the group being opened, and carries its first messages. Valid only during `open`
 * (PLG-4). */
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
   * allgather calls this every few milliseconds, and returns its failure as it is (PLG-4, DTH-3).
   */
  plait_status (*check)(const plait_setup* setup);
};

/* ---- What a plugin offers -------------------------------------------------------------------- */

/* The plugin defines this struct, to hold its state for one group. */
typedef struct plait_transport plait_transport;

/* The library moves data only inside progress, and may still have some to move when every task is
 * complete. The core then goes on calling progress, and sleeping on `arm`, while the group is idle.
 * Without this, a completed send must arrive with no further call on its sender (PLG-11). */
#define PLAIT_NEEDS_IDLE_PROGRESS UINT32_C(0x1)
/* For an on_device plugin whose abort can end a peer's task as if it had succeeded. The core then
 * reports success only once the ranks that gave the data have confirmed theirs, on the host.
 * Unless it is `tagged`, the core also tells every rank's application before it aborts on any.
 * Without this, a task must not succeed unless its data has come (PLG-17). */
#define PLAIT_NEEDS_CONFIRMATION UINT32_C(0x2)

/* Must live, unchanged, as long as the process (PLG-2). Its first three fields are the same in
 * every major version. The core refuses to load it, and says why, unless:
 * - its name is well formed and not "auto", and it has every function that is not optional;
 * - its options have names of their own, and defaults that parse;
 * - any_source and peer_isolation come with tagged, and peer_isolation with fail_peer;
 * - on_device comes with a memory provider, and without peer_isolation, self_checking or idle
 *   progress;
 * - capture and coalescing come with on_device, and capture with the provider's functions for it.
 */
typedef struct plait_plugin {
  uint32_t struct_size;
  uint16_t abi_major; /* PLAIT_ABI_MAJOR */
  uint16_t abi_minor; /* PLAIT_ABI_MINOR */
  const char* name;   /* Lower-case letters, digits and underscores. */
  const char* version;
  uint32_t wire_version; /* Ranks whose wire versions differ cannot form a group. */
  uint32_t needs;        /* PLAIT_NEEDS_ bits. */
  uint64_t capabilities;
  /* Optional; ends with null. The core checks that the ranks agree on them (DIS-8). */
  const plait_option* const* options;

  /* Every rank opens the group at the same time, a group of one too. A group is any list of ranks,
   * numbered by setup->rank alone (GRP-1, GRP-2). If one rank fails, the others' allgather and
   * check do, and so must their `open` (PLG-4). A plugin that has peer isolation and is not
   * self-checking is opened twice: collectives get a transport of their own, so that the core can
   * abort them and spare the user's sends and receives. */
  plait_status (*open)(const plait_setup* setup, plait_transport** transport);
  /* No task is pending. It waits for no other rank (PLG-12, GRP-7), yet sends that have completed
   * must still arrive, even if this rank has unread input or more comes later (DTH-4, AGE-9). It
   * frees what the group took, though after an abort it may abandon memory (GRP-9), and leaves no
   * file behind (PRC-7). If abi_minor is 2 or more, it is also called when the process exits with
   * the group open, after static destructors. */
  void (*close)(plait_transport* transport);
  /* Takes a collective, or sends and receives that must progress together. A task that cannot
   * start is completed with a failure. A send need not complete before its receive is posted
   * (PLG-9). */
  void (*post)(plait_transport* transport, const plait_task* const* tasks, uint64_t count);
  /* Does a bounded amount of work. Returns nonzero if anything happened, as it has when a task was
   * completed (PLG-5), and otherwise 0, so that the rank can sleep (PLG-10). Nor may the plugin's
   * own threads spin while a rank waits (REQ-9). */
  int32_t (*progress)(plait_transport* transport);
  /* May be called during another call on the group, and more than once. From then on, progress
   * fails every task, pending or new, with PLAIT_ERROR_ABORTED, as soon as its buffers are free and
   * without any peer's help (PLG-13, REC-1). A pending task whose work is done may succeed. */
  void (*abort)(plait_transport* transport);

  /* The rest is optional. */

  /* Fails, with the reason, if the plugin cannot run on this machine. It may be called again and
   * again (PLG-2). */
  plait_status (*probe)(void);
  /* Whether the plugin runs this collective itself. The answer may depend only on the kind, type,
   * reduction, scale and on what the ranks agree on; not on the buffers, a "V" form's count or
   * ALLTOALLV's counts. When the question is about the plugin in general, `transport` and the
   * task's pointers are null, and it takes each kind that it would in some group. A self-checking
   * plugin must support the barrier (PLG-3). */
  int32_t (*supports)(plait_transport* transport, const plait_task* task);
  /* Prepares for sleep. Returns a descriptor that will become readable once progress has work, or
   * -1 if it may have some already, though not forever while a peer is silent (PLG-10). An abort
   * need not make it readable. Without this function, or on a device, the core polls, with
   * pauses. */
  int32_t (*arm)(plait_transport* transport);
  /* Completes a pending task with PLAIT_ERROR_ABORTED, if that leaves the group's other tasks
   * intact. Otherwise does nothing, and the task goes on. With any_source, it must take back every
   * receive that nothing has matched (PLG-14). */
  void (*cancel)(plait_transport* transport, const plait_task* task);
  /* As abort, but only for the sends and receives with one peer. It also discards that peer's
   * messages that no receive has taken, even those that arrived whole, so that a receive from any
   * source never gets one (PLG-15, DTH-7). Other peers' messages go on, even if this peer died in
   * the middle of one (DTH-6). Needed for peer isolation. */
  void (*fail_peer)(plait_transport* transport, int32_t peer);
  /* Returns a table that lives as long as the process, or null for a name that the plugin does not
   * know (PLG-2). Vendors mint their own names. */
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
 * and events belong to the selected device. A failure gives its reason through host->fail
 * (PLG-18). Copies and events are ordered on their streams (DEV-1).
 *
 * Nothing may wait for a stream but the functions that release, and a copy to or from host memory
 * that is not from allocate_host (PLG-19). No function may disturb a graph that is being captured
 * on another stream. */
struct plait_memory_provider {
  uint32_t struct_size;
  uint32_t reserved;
  const char* name; /* The kind of device, as PyTorch would name it: "cuda". */
  plait_status (*device_count)(int32_t* count);
  /* These two are for the calling thread. It has device -1 if it has selected none (PLG-18). */
  plait_status (*selected_device)(int32_t* device);
  plait_status (*select_device)(int32_t device);
  plait_status (*allocate)(uint64_t bytes, void** memory); /* Aligned to 256 (PLG-18). */
  plait_status (*release)(void* memory);
  /* Ordered on `stream`. Either side may be host memory. */
  plait_status (*copy)(void* to, const void* from, uint64_t bytes, void* stream);
  plait_status (*stream_create)(void** stream); /* It waits for no other stream (PLG-19). */
  plait_status (*stream_destroy)(void* stream);
  plait_status (*stream_wait)(void* stream, void* event);
  plait_status (*event_create)(void** event); /* Never null (PLG-18). */
  plait_status (*event_destroy)(void* event);
  /* A record replaces any earlier one. The test gives PLAIT_PENDING until the stream has reached it
   * (PLG-19). */
  plait_status (*event_record)(void* event, void* stream);
  plait_status (*event_test)(void* event);

  /* The rest is optional. */

  /* Names the hardware, for reports. */
  plait_status (*describe)(int32_t device, plait_sink sink, void* context);
  /* Host memory that copies quickly, such as pinned pages. Give both or neither (PLG-18). */
  plait_status (*allocate_host)(uint64_t bytes, void** memory);
  plait_status (*release_host)(void* memory);
  /* plait_reduce_kernel with one output, on the device and ordered on `stream`. The buffers are
   * aligned to an element. After PLAIT_ERROR_UNSUPPORTED, the core reduces on the host. The rules
   * for a task's reductions apply (NUM-2). */
  plait_status (*reduce)(plait_type type, plait_reduction reduction, const void* const* inputs,
                         uint32_t input_count, void* output, uint64_t count, uint32_t divisor,
                         double scale, void* stream);
  /* For a device that captures streams into graphs. Gives 0 if `stream` is not being captured, and
   * otherwise a number that no other capture has. Before a capture, `reduce` may be given a count
   * of 0, to ask whether it has the reduction. Since ABI 1.4. */
  plait_status (*stream_capture)(void* stream, uint64_t* capture);
  /* Lets the core see a replay that is stuck. Adds a node to the graph that `stream` is being
   * captured into, which sets `*flag`, from allocate_host, to 1, and records `event`. The event is
   * pending from the launch of each replay. The node follows all that is on the stream now, and
   * nothing follows it. If `*node` is not null, it is the node from an earlier call in this
   * capture, and only has to follow more. Since ABI 1.4. */
  plait_status (*capture_watch)(void* stream, void* event, uint32_t* flag, void** node);
};

#ifdef __cplusplus
}
#endif

#endif /* PLAIT_PLUGIN_H_ */
