/* Plait's interface for applications. C99.
 *
 * Conventions, for this header and for plugin.h:
 *
 * - A function that can fail returns a plait_status. After a failure, plait_error_message() says
 *   what went wrong, and out-parameters are unchanged unless the function says otherwise.
 * - Every struct begins with `struct_size`. Zero the struct, then set that to its sizeof. Structs
 *   grow only at the end, and a zero field means the default. A nonzero field that this library
 *   does not know is refused.
 * - Pointers are borrowed for the call, except where a comment gives a longer life.
 * - Counts and offsets are in elements. Ranks are numbered within their group, from 0.
 * - Names and options are case-insensitive, and spaces around them are ignored.
 * - Any function may be called from any thread. A handle must not be used while, or after, it is
 *   destroyed, nor in a forked child. Destroying a null handle does nothing.
 * - Plait never exits or aborts the process, and no exception leaves it.
 */
#ifndef PLAIT_PLAIT_H_
#define PLAIT_PLAIT_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PLAIT_EXPORT __attribute__((visibility("default")))

#define PLAIT_ABI_MAJOR 1
#define PLAIT_ABI_MINOR 6

/* The release of the loaded library, such as "0.1.0". */
PLAIT_EXPORT const char* plait_version(void);

/* When a timeout that starts now would end, in nanoseconds on the clock of Plait's own deadlines;
 * 0 gives the present time, and PLAIT_NO_TIMEOUT gives INT64_MAX. The clock is monotonic and, while
 * a group exists, stands still when the process is suspended. Since ABI 1.2. */
PLAIT_EXPORT uint64_t plait_deadline_ns(uint64_t timeout_ms);

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef int32_t plait_status;
enum {
  PLAIT_OK = 0,
  PLAIT_PENDING = 1,           /* Not an error: the request is still under way. */
  PLAIT_ERROR_INVALID = 2,     /* Bad input. Nothing was started, and the group is still usable. */
  PLAIT_ERROR_UNSUPPORTED = 3, /* Needs a capability that the backend lacks. Likewise harmless. */
  PLAIT_ERROR_NOT_FOUND = 4,   /* No such backend, key or name. */
  PLAIT_ERROR_UNAVAILABLE = 5, /* The backend cannot load, or cannot run on this machine. */
  PLAIT_ERROR_NOT_MEMBER = 6,  /* That rank is not in that group. */
  PLAIT_ERROR_TRUNCATED = 7,   /* The message was longer than the receive. */
  PLAIT_ERROR_MISMATCH = 8,    /* Ranks disagree about a call or a setting. */
  PLAIT_ERROR_TIMEOUT = 9,
  PLAIT_ERROR_PEER_LOST = 10, /* A rank that the call needs has died or left. */
  PLAIT_ERROR_ABORTED = 11,
  PLAIT_ERROR_LIMIT = 12, /* Out of memory, or past a documented limit. */
  PLAIT_ERROR_SYSTEM = 13 /* The operating system, a store or a backend failed. */
};

/* Describes this thread's last failure. Valid until its next failure. */
PLAIT_EXPORT const char* plait_error_message(void);

/* ---- Types, reductions and operations -------------------------------------------------------- */

typedef int32_t plait_type;
enum {
  PLAIT_BYTE = 0, /* Moves anything. Only the bitwise reductions apply. */
  PLAIT_BOOL = 1,
  PLAIT_INT8 = 2,
  PLAIT_UINT8 = 3,
  PLAIT_INT16 = 4,
  PLAIT_UINT16 = 5,
  PLAIT_INT32 = 6,
  PLAIT_UINT32 = 7,
  PLAIT_INT64 = 8,
  PLAIT_UINT64 = 9,
  PLAIT_FLOAT16 = 10,
  PLAIT_BFLOAT16 = 11,
  PLAIT_FLOAT32 = 12,
  PLAIT_FLOAT64 = 13,
  /* Since ABI 1.4. The 8-bit floats of the Open Compute Project. A result that is too large for
   * one, or infinite, becomes its largest finite value. */
  PLAIT_FLOAT8_E4M3 = 14,
  PLAIT_FLOAT8_E5M2 = 15
};

/* Integers wrap, and their average is the wrapped sum divided toward zero. On bool, sum and max
 * are OR, product and min are AND, and the result is 0 or 1. NaN wins min and max. */
typedef int32_t plait_reduction;
enum {
  PLAIT_SUM = 0,
  PLAIT_PRODUCT = 1,
  PLAIT_MIN = 2,
  PLAIT_MAX = 3,
  PLAIT_AVERAGE = 4,
  PLAIT_BIT_AND = 5,
  PLAIT_BIT_OR = 6,
  PLAIT_BIT_XOR = 7
};

/* Each line gives the elements in `input` and in `output`, in a group of N ranks. A buffer marked
 * "root" is ignored on the other ranks. A "V" form has `count` elements on this rank, and every
 * rank passes the same counts, except in ALLTOALLV. */
typedef int32_t plait_kind;
enum {
  PLAIT_BARRIER = 1,
  PLAIT_BROADCAST = 2,        /* count (root)         -> count                */
  PLAIT_ALLREDUCE = 3,        /* count                -> count                */
  PLAIT_REDUCE = 4,           /* count                -> count (root)         */
  PLAIT_ALLGATHER = 5,        /* count                -> N * count            */
  PLAIT_ALLGATHERV = 6,       /* count                -> output_counts        */
  PLAIT_GATHER = 7,           /* count                -> N * count (root)     */
  PLAIT_GATHERV = 8,          /* count                -> output_counts (root) */
  PLAIT_SCATTER = 9,          /* N * count (root)     -> count                */
  PLAIT_SCATTERV = 10,        /* input_counts (root)  -> count                */
  PLAIT_REDUCE_SCATTER = 11,  /* N * count            -> count                */
  PLAIT_REDUCE_SCATTERV = 12, /* input_counts         -> count                */
  PLAIT_ALLTOALL = 13,        /* N * count            -> N * count            */
  PLAIT_ALLTOALLV = 14,       /* input_counts         -> output_counts        */
  PLAIT_SEND = 15,            /* count                                        */
  PLAIT_RECV = 16             /*                         at most count        */
};

/* The names of the constants above, in lower case without the prefix: "float32", "allreduce". */
typedef int32_t plait_vocabulary;
enum { PLAIT_STATUSES = 1, PLAIT_TYPES = 2, PLAIT_REDUCTIONS = 3, PLAIT_KINDS = 4 };

/* Null if there is no such value. */
PLAIT_EXPORT const char* plait_name_format(plait_vocabulary vocabulary, int32_t value);
PLAIT_EXPORT plait_status plait_name_parse(plait_vocabulary vocabulary, const char* name,
                                           int32_t* value);
/* Reads a size as options do: "65536", "64k", "64K" and "64KiB" are the same. */
PLAIT_EXPORT plait_status plait_size_parse(const char* text, uint64_t* bytes);
/* Bytes in one element; 0 if there is no such type. */
PLAIT_EXPORT uint64_t plait_type_size(plait_type type);

/* ---- Memory ---------------------------------------------------------------------------------- */

/* Zeroed, page-aligned host memory that ranks on this host can map, so that collectives on it need
 * no staging copy. Needs no group. Zero bytes gives a null pointer. */
PLAIT_EXPORT plait_status plait_alloc(uint64_t bytes, void** memory);
PLAIT_EXPORT plait_status plait_free(void* memory);

/* Describes memory that the host cannot touch; see plugin.h. It is a backend's extension, or the
 * application's own table, and lives as long as the process. */
typedef struct plait_memory_provider plait_memory_provider;
#define PLAIT_MEMORY_PROVIDER_EXTENSION "plait.memory_provider.1"

/* ---- Threads --------------------------------------------------------------------------------- */

/* The application's threads, among which shm divides a large collective. Only the application's
 * own threads call these functions, from within Plait's. They must not call Plait. */
typedef struct plait_thread_pool {
  uint32_t struct_size;
  uint32_t reserved;
  /* How many threads the calling one may use now, itself included. */
  uint32_t (*size)(void* context);
  /* Calls `work` once for each index below `count`, and returns when all have returned. The calls
   * should run side by side, but need not. */
  void (*run)(void* context, uint32_t count, void (*work)(void* argument, uint32_t index),
              void* argument);
  void* context;
} plait_thread_pool;

/* From now on, the whole process uses `pool` and not threads of Plait's own, or the reverse if it
 * is null. The pool lives as long as the process. Since ABI 1.5. */
PLAIT_EXPORT plait_status plait_set_thread_pool(const plait_thread_pool* pool);

/* ---- Backends -------------------------------------------------------------------------------- */

#define PLAIT_CAPABILITY_TAGGED UINT64_C(0x1)     /* Tags, and messages progress independently. */
#define PLAIT_CAPABILITY_ANY_SOURCE UINT64_C(0x2) /* Receives from PLAIT_ANY_SOURCE. */
#define PLAIT_CAPABILITY_PEER_ISOLATION UINT64_C(0x4) /* Messages outlive a third rank. */
#define PLAIT_CAPABILITY_NAN_WINS UINT64_C(0x8)       /* Native min and max propagate NaN. */
#define PLAIT_CAPABILITY_REPRODUCIBLE UINT64_C(0x10)  /* Native reductions repeat bit for bit. */
#define PLAIT_CAPABILITY_SELF_CHECKING UINT64_C(0x20) /* The plugin compares fingerprints. */
#define PLAIT_CAPABILITY_ON_DEVICE UINT64_C(0x40)     /* Moves its provider's memory alone. */
/* Native reductions do not flush subnormal numbers to zero. Since ABI 1.3. */
#define PLAIT_CAPABILITY_SUBNORMALS UINT64_C(0x80)
/* Every descriptor that it opens, or that its libraries do, is close-on-exec. Since ABI 1.3. */
#define PLAIT_CAPABILITY_CLOSE_ON_EXEC UINT64_C(0x100)
/* Its operations can be captured into a device's graph. Since ABI 1.4. */
#define PLAIT_CAPABILITY_CAPTURE UINT64_C(0x200)
/* It launches coalesced collectives together. Since ABI 1.4. */
#define PLAIT_CAPABILITY_COALESCING UINT64_C(0x400)

typedef int32_t plait_option_type;
enum {
  PLAIT_OPTION_TEXT = 0,
  PLAIT_OPTION_NUMBER = 1, /* A whole number, not negative. */
  PLAIT_OPTION_SIZE = 2,   /* As plait_size_parse reads it. */
  PLAIT_OPTION_SWITCH = 3  /* on or off. */
};

typedef struct plait_option {
  uint32_t struct_size;
  plait_option_type type;
  const char* name;
  const char* default_value;
  const char* help;
  uint32_t per_rank; /* Nonzero if ranks may differ. Otherwise they are checked to agree. */
  uint32_t reserved;
} plait_option;

/* Its strings and options live as long as the process. */
typedef struct plait_backend_info {
  uint32_t struct_size;
  uint32_t wire_version;
  const char* name;
  const char* version;
  const char* path; /* Empty for a backend registered in process. */
  uint64_t capabilities;
  uint64_t native_kinds; /* Bit (1 << kind) is set if the plugin runs that kind for any type. */
  const plait_option* const* options; /* The plugin's, then the core's; ends with null. */
  uint16_t abi_major;                 /* Of the headers that it was built with. */
  uint16_t abi_minor;
  uint32_t reserved;
} plait_backend_info;

/* Receives bytes that are valid during the call. They need not end with a zero. */
typedef void (*plait_sink)(void* context, const void* data, uint64_t bytes);

/* Gives `sink` the name of each backend that can be found, without loading any. */
PLAIT_EXPORT plait_status plait_backend_list(plait_sink sink, void* context);

/* These load `backend`: a name, or a path (which has a slash or ends in ".so"). After "shm+", it
 * serves between hosts, and shm within each. "auto" is shm on one host; across hosts it is shm+ucx
 * if that connects, else shm+gloo, or with neither the control mesh. It gives device memory to the
 * backend that provides it. */
PLAIT_EXPORT plait_status plait_backend_describe(const char* backend, plait_backend_info* info);
/* Fails with the reason if the backend cannot run on this machine. */
PLAIT_EXPORT plait_status plait_backend_probe(const char* backend);
/* The table lives as long as the process. */
PLAIT_EXPORT plait_status plait_backend_extension(const char* backend, const char* name,
                                                  const void** table);

/* ---- Stores ---------------------------------------------------------------------------------- */

/* A key-value store through which ranks find each other. */
typedef struct plait_store plait_store;

typedef struct plait_store_config {
  uint32_t struct_size;
  uint32_t serve;      /* tcp:// only. Nonzero: this process serves it. Port 0 picks a free port. */
  const char* url;     /* "tcp://HOST:PORT" or "file://PATH". */
  uint64_t timeout_ms; /* For connecting, and for each call but wait. Default: 5 minutes. */
} plait_store_config;

/* A caller's own store. Each function does what the plait_store_ function of its name does, and
 * may be called from several threads at once. */
typedef struct plait_store_functions {
  uint32_t struct_size;
  uint32_t reserved;
  plait_status (*set)(void* self, const char* key, const void* value, uint64_t bytes);
  plait_status (*get)(void* self, const char* key, plait_sink sink, void* context);
  plait_status (*add)(void* self, const char* key, int64_t amount, int64_t* total);
  plait_status (*compare_set)(void* self, const char* key, const void* expected,
                              uint64_t expected_bytes, const void* value, uint64_t bytes,
                              int32_t* swapped);
  plait_status (*wait)(void* self, const char* key, uint64_t timeout_ms);
  plait_status (*remove)(void* self, const char* key);
  const char* (*error_message)(void* self); /* Optional: this thread's last failure. */
  void (*destroy)(void* self);              /* Optional: Plait is done with `self`. */
} plait_store_functions;

PLAIT_EXPORT plait_status plait_store_open(const plait_store_config* config, plait_store** store);
PLAIT_EXPORT plait_status plait_store_wrap(const plait_store_functions* functions, void* self,
                                           plait_store** store);
/* A view of `base` with "PREFIX/" before every key. Either may be destroyed first. */
PLAIT_EXPORT plait_status plait_store_prefix(plait_store* base, const char* prefix,
                                             plait_store** store);
PLAIT_EXPORT void plait_store_destroy(plait_store* store);
/* With the port that was picked; empty for a caller's store. Lives as long as the handle. */
PLAIT_EXPORT const char* plait_store_url(const plait_store* store);

PLAIT_EXPORT plait_status plait_store_set(plait_store* store, const char* key, const void* value,
                                          uint64_t bytes);
/* Does not wait: a missing key is PLAIT_ERROR_NOT_FOUND. */
PLAIT_EXPORT plait_status plait_store_get(plait_store* store, const char* key, plait_sink sink,
                                          void* context);
/* Adds atomically to a value kept as decimal text. A missing key counts as 0. */
PLAIT_EXPORT plait_status plait_store_add(plait_store* store, const char* key, int64_t amount,
                                          int64_t* total);
/* Sets the key if it holds `expected`, or, where that is null, if it is missing. */
PLAIT_EXPORT plait_status plait_store_compare_set(plait_store* store, const char* key,
                                                  const void* expected, uint64_t expected_bytes,
                                                  const void* value, uint64_t bytes,
                                                  int32_t* swapped);
/* Waits until the key exists, or fails with PLAIT_ERROR_TIMEOUT. */
PLAIT_EXPORT plait_status plait_store_wait(plait_store* store, const char* key,
                                           uint64_t timeout_ms);
/* Removing a missing key succeeds. */
PLAIT_EXPORT plait_status plait_store_remove(plait_store* store, const char* key);

/* ---- Groups ---------------------------------------------------------------------------------- */

typedef struct plait_group plait_group;

#define PLAIT_NO_TIMEOUT UINT64_MAX
#define PLAIT_NO_COLOR (-1)

/* A null config means all defaults. A group made from another takes the fields down to
 * `timeout_ms`, each defaulting to its parent's; the rest must be zero. */
typedef struct plait_group_config {
  uint32_t struct_size;
  uint32_t reserved;
  const char* name;       /* In errors, and sets apart groups that start at once. Default: world. */
  const char* backend;    /* Default: PLAIT_BACKEND, else "auto". */
  const char* options;    /* "key=value,key=value", applied after those in PLAIT_OPTIONS. */
  uint64_t timeout_ms;    /* For creation and for each operation. Default: 10 minutes. */
  const char* rendezvous; /* "tcp://HOST:PORT", "file://PATH" or, by default, "env://". */
  plait_store* store;     /* Instead of `rendezvous`. */
  int32_t rank;
  int32_t size; /* If 0, rank and size come from the launcher's environment. */
} plait_group_config;

/* Every rank calls this; it returns when all have joined. */
PLAIT_EXPORT plait_status plait_group_create(const plait_group_config* config, plait_group** group);

/* Only the listed ranks of `parent` call this, with the same list; position in it is the new rank.
 * Any other rank gets PLAIT_ERROR_NOT_MEMBER at once. The groups may be destroyed in any order. */
PLAIT_EXPORT plait_status plait_group_subgroup(plait_group* parent, const int32_t* ranks,
                                               int32_t size, const plait_group_config* config,
                                               plait_group** group);

/* A collective of `parent`. Ranks of one color form a group, ordered by key and then by rank.
 * PLAIT_NO_COLOR gives a null group. */
PLAIT_EXPORT plait_status plait_group_split(plait_group* parent, int32_t color, int32_t key,
                                            const plait_group_config* config, plait_group** group);

/* Aborts `parent`, and makes a group of the survivors that call this, in their old order. A member
 * that is alive and has not called within the timeout is left out, provided that the callers are a
 * majority of the members not proven dead. */
PLAIT_EXPORT plait_status plait_group_shrink(plait_group* parent, const plait_group_config* config,
                                             plait_group** group);

/* Ends every pending and later operation on this rank with PLAIT_ERROR_ABORTED, and tells the
 * other ranks. It needs no call from them. If its kernels' end could release theirs, it first waits
 * up to 3 s for their plait_device_failure_callback. `reason` may be null. */
PLAIT_EXPORT plait_status plait_group_abort(plait_group* group, const char* reason);

/* Aborts what is pending and waits for no other rank. Requests outlive their group. */
PLAIT_EXPORT void plait_group_destroy(plait_group* group);

/* -1 for a null group. */
PLAIT_EXPORT int32_t plait_group_rank(const plait_group* group);
PLAIT_EXPORT int32_t plait_group_size(const plait_group* group);
/* The backend that was named, or that "auto" chose for host memory. */
PLAIT_EXPORT const char* plait_group_backend(const plait_group* group);
/* That backend's. 0 for a null group. */
PLAIT_EXPORT uint64_t plait_group_capabilities(const plait_group* group);

/* The device on which an on_device backend takes this rank's buffers: the option `device`, else the
 * local rank's, or the only one that is visible. With the option `lazy_device`, or with "auto" and
 * no `device`, the group's first operation on such a backend may choose another. */
PLAIT_EXPORT plait_status plait_group_device(const plait_group* group,
                                             const plait_memory_provider* provider,
                                             int32_t* device);

/* `has_graphs` is nonzero if an operation of the group was captured: any replay may be affected. */
typedef void (*plait_device_failure_callback)(void* context, plait_status status,
                                              const char* message, int32_t has_graphs);

/* Sets what to call when the group's on_device backend fails, before any rank's kernels are made to
 * quit. Until the callback returns, work that follows them has not seen their undefined results, so
 * it can end the process in time. It runs once, on any thread, and not for this rank's own abort,
 * shrink or destroy. Of Plait it may call only plait_request_wait_enqueued, on a request that is
 * enqueued. When this function returns, any earlier callback is over, and will not be called.
 * `callback` may be null. Since ABI 1.4. */
PLAIT_EXPORT plait_status plait_group_on_device_failure(plait_group* group,
                                                        plait_device_failure_callback callback,
                                                        void* context);

/* Finds the number in `to` of a rank of `from`. Both descend from one plait_group_create or
 * plait_group_join. */
PLAIT_EXPORT plait_status plait_group_translate(const plait_group* from, int32_t rank,
                                                const plait_group* to, int32_t* translated);

/* Lists, in order, the members that this rank knows to be lost: they died, exited or destroyed the
 * group, or did not respond after a collective timed out. `ranks` has room for every member. Asks
 * no other rank. Since ABI 1.1. */
PLAIT_EXPORT plait_status plait_group_lost_ranks(const plait_group* group, int32_t* ranks,
                                                 int32_t* count);

#define PLAIT_KEY_BYTES 32

/* Gives PLAIT_KEY_BYTES random bytes that are the same on every member, differ between groups, and
 * are known only within the job. They never pass through a backend, so they can sign messages that
 * do. Since ABI 1.2. */
PLAIT_EXPORT plait_status plait_group_key(const plait_group* group, uint8_t* key);

/* Writes this rank's recent operations into `directory` (null: PLAIT_TRACE_DIR). */
PLAIT_EXPORT plait_status plait_group_dump(plait_group* group, const char* directory);

/* ---- Growing a group. Since ABI 1.6 ---------------------------------------------------------- */

#define PLAIT_ANY_RANK (-1)

/* Lets other processes find the group and ask to join it. Every member calls this, and waits for no
 * other. Of `config` it takes `name`, which defaults to the group's, and `store` or `rendezvous`,
 * which defaults to that of plait_group_create. A surviving member serves a tcp:// address. The
 * groups that shrink, admit, join and merge make from a listening one listen too. */
PLAIT_EXPORT plait_status plait_group_listen(plait_group* group, const plait_group_config* config);

/* Waits, for up to `timeout_ms`, until the group that listens at the config's name and rendezvous,
 * or store, admits this process. It then has that group's timeout and, by default, its backend and
 * options. Members keep their numbers through shrinks, and their ranks are those numbers with the
 * gaps closed. `rank` is the number to take, which no running member may own. PLAIT_ANY_RANK takes
 * the lowest that is free, until a replacement asks for it. If `rank` and `size` are both 0, the
 * number is the launcher's rank, or any if there is no launcher. */
PLAIT_EXPORT plait_status plait_group_join(const plait_group_config* config, plait_group** group);

/* A collective of `parent`, whose members join a listening group together, and come after its
 * members. `config` is as for plait_group_join, with no rank or size. If nobody admits them in
 * time, `parent` is unharmed. */
PLAIT_EXPORT plait_status plait_group_merge(plait_group* parent, const plait_group_config* config,
                                            plait_group** group);

/* How many processes are ready to be admitted, as far as this rank has heard. Asks no other rank,
 * so ranks may differ. If there are none, it waits up to `patience_ms` for one, or until a member
 * is lost or the group fails. */
PLAIT_EXPORT plait_status plait_group_waiting(const plait_group* group, uint64_t patience_ms,
                                              int32_t* count);

/* A collective of `parent`, which listens. If nobody waits, it costs one small allreduce and gives
 * a null group. Otherwise it gives the group that succeeds `parent`: its members and the newcomers
 * or, if one of them fails meanwhile, the surviving members alone. `parent` can then still finish
 * what is pending, but no longer shrink or admit. Newcomers get `timeout_ms` to set the group up;
 * 0 means the group's timeout, up to a minute. An abort ends this call, and a merge. */
PLAIT_EXPORT plait_status plait_group_admit(plait_group* parent, uint64_t timeout_ms,
                                            plait_group** group);

/* ---- Running operations ---------------------------------------------------------------------- */

#define PLAIT_ANY_SOURCE (-1) /* Any rank but this one. */

typedef int32_t plait_state;
enum {
  PLAIT_ACCEPTED = 1,
  PLAIT_ENQUEUED = 2, /* On its device stream: later work on that stream sees the result. */
  PLAIT_COMPLETE = 3  /* Succeeded or failed. Nothing touches its buffers any more. */
};

typedef struct plait_result {
  uint32_t struct_size;
  plait_state state;
  plait_status status;
  int32_t source; /* Of a receive. */
  uint64_t bytes; /* Of a receive: the length that was sent, even if it did not fit. */
} plait_result;

/* Runs once, on any thread, before test or wait reports completion and before the group's destroy
 * returns. A group's callbacks run one at a time. It may post, but must not wait or destroy the
 * group. plait_error_message() describes a failure. */
typedef void (*plait_callback)(void* context, const plait_result* result);

/* How a framework takes part in an operation on an on_device backend. Each function is optional,
 * runs on any thread before the operation is complete, and must not call Plait. Since ABI 1.4. */
typedef struct plait_op_hooks {
  uint32_t struct_size;
  uint32_t reserved;
  /* Returns scratch memory on the device, aligned to 256, for use on the operation's stream; or
   * null if there is none. The caller frees it once the operation is complete. */
  void* (*allocate)(void* context, uint64_t bytes);
  /* These two bracket the operation on its stream, however late it gets there, unless the backend
   * is tagged. Plait's earlier operations on that stream are there before the first is called, and
   * its later ones come after the second. All those of one batch are bracketed together. */
  void (*starting)(void* context);
  void (*enqueued)(void* context);
} plait_op_hooks;

/* Buffers must stay valid, and untouched, until the operation is complete; all else is copied.
 * Input and output may not overlap, except exactly in place: the same buffer or, where one side has
 * a block for each rank, this rank's block of it. The all-to-alls have no in-place form. Fields
 * that a kind does not use must be zero. Ranks call a group's collectives in the same order. */
typedef struct plait_op {
  uint32_t struct_size;
  plait_kind kind;
  const void* input;
  void* output;
  uint64_t count;
  plait_type type;
  plait_reduction reduction;
  int32_t peer; /* The root, destination or source. */
  uint32_t tag;
  /* An entry for each rank. Null offsets mean blocks packed in rank order. */
  const uint64_t* input_counts;
  const uint64_t* input_offsets;
  const uint64_t* output_counts;
  const uint64_t* output_offsets;
  const double* scale; /* Multiplies a floating-point reduction's result. */
  uint64_t timeout_ms; /* Default: the group's. */
  plait_callback callback;
  void* callback_context;
  /* Owns both buffers. Null for host memory. All ranks of a collective, and both sides of a
   * message, use the same kind of memory. */
  const plait_memory_provider* provider;
  void* stream; /* The operation follows what is on this stream of the provider's. */
  int32_t device;
  uint32_t reserved;
  /* The rest is ignored unless an on_device backend runs the operation. Since ABI 1.4. */
  const plait_op_hooks* hooks; /* Copied. */
  void* hooks_context;
  /* Nonzero in a batch: the backend may launch this collective together with the one before it, on
   * the same stream. Every rank must ask alike. */
  uint64_t coalesce;
} plait_op;

typedef struct plait_request plait_request;

/* Posts and waits. `result` may be null; it is filled on failure too, unless the call was refused.
 */
PLAIT_EXPORT plait_status plait_group_run(plait_group* group, const plait_op* op,
                                          plait_result* result);

/* Starts an operation without waiting. It goes on whether or not anyone waits for it. */
PLAIT_EXPORT plait_status plait_group_post(plait_group* group, const plait_op* op,
                                           plait_request** request);

/* Starts all of the operations, or refuses all. Sends and receives that are adjacent in a batch
 * progress together on every backend. Fills `requests` with one for each. */
PLAIT_EXPORT plait_status plait_group_post_batch(plait_group* group, const plait_op* const* ops,
                                                 uint64_t count, plait_request** requests);

/* These return the operation's status, or PLAIT_PENDING, and fill `result` unless it is null. */
PLAIT_EXPORT plait_status plait_request_test(plait_request* request, plait_result* result);
PLAIT_EXPORT plait_status plait_request_wait(plait_request* request, plait_result* result);
/* Gives up waiting after `patience_ms`, and leaves the operation running. */
PLAIT_EXPORT plait_status plait_request_wait_for(plait_request* request, uint64_t patience_ms,
                                                 plait_result* result);
/* As that, but succeeds once the operation is enqueued or complete, so that later work on its
 * stream sees the result. An enqueued operation may still fail. */
PLAIT_EXPORT plait_status plait_request_wait_enqueued(plait_request* request, uint64_t patience_ms,
                                                      plait_result* result);
/* Replaces a pending operation's deadline with one that is `timeout_ms` from now, or with none for
 * PLAIT_NO_TIMEOUT. Does nothing once the deadline has passed. Since ABI 1.1. */
PLAIT_EXPORT plait_status plait_request_set_timeout(plait_request* request, uint64_t timeout_ms);
/* A pending operation goes on, and still calls its callback. */
PLAIT_EXPORT void plait_request_destroy(plait_request* request);

#ifdef __cplusplus
}
#endif

#endif /* PLAIT_PLAIT_H_ */
