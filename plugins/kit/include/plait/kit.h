/* The plugin kit: makes a backend out of byte streams. C99.
 *
 * You say how to listen, connect, read and write. The kit supplies the functions of plait_plugin,
 * with tag matching, flow control, cancel, fail_peer, abort, sleeping and a close that loses
 * nothing.
 *
 * The kit is source code that is compiled into your plugin, and is no part of the binary interface.
 */
#ifndef PLAIT_KIT_H_
#define PLAIT_KIT_H_

#include <sys/types.h>
#include <sys/uio.h>

#include "plait/plugin.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(hidden)

#define PLAIT_KIT_CAPABILITIES \
  (PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ANY_SOURCE | PLAIT_CAPABILITY_PEER_ISOLATION)

/* Changes with the kit's frames. Add it to your plugin's wire_version. */
#define PLAIT_KIT_WIRE_VERSION 2

/* ---- What you supply ------------------------------------------------------------------------- */

/* A reliable, ordered connection in both directions, or a listener. It starts as {-1, NULL}. Once
 * you have set either field the kit will close it, even if the call that set it fails. */
typedef struct plait_kit_stream {
  /* Polls as readable or writable when the stream is. Without one, leave out plait_kit_arm. */
  int descriptor;
  void* context; /* Yours. */
} plait_kit_stream;

typedef struct plait_kit_address {
  uint64_t data[16]; /* Has room for any struct sockaddr. */
  uint32_t bytes;    /* Starts as the size of `data`. */
} plait_kit_address;

/* No function may block. They fail as system calls do, with -1 and errno, where EAGAIN asks the kit
 * to try again later. Different groups call them at once, from different threads. */
typedef struct plait_kit_backend {
  /* Makes this rank's listener, and gives the address that reaches it. The kit drops callers that
   * do not know the group's random token, and closes the listener before `open` returns. */
  int (*listen)(const plait_setup* setup, plait_kit_stream* listener, plait_kit_address* address);
  /* May return before the connection is made, if `write` says EAGAIN until then. */
  int (*connect)(const plait_kit_address* address, plait_kit_stream* stream);
  /* Fail with ECONNABORTED to turn a caller away. */
  int (*accept)(plait_kit_stream* listener, plait_kit_stream* stream);
  /* As readv and writev: they return the bytes moved, and `read` returns 0 at the stream's end. */
  ssize_t (*read)(plait_kit_stream* stream, struct iovec* parts, int count);
  ssize_t (*write)(plait_kit_stream* stream, struct iovec* parts, int count);
  void (*close)(plait_kit_stream* stream);

  /* The rest is optional. */

  /* For a stream that can lose written bytes when it is closed, as TCP can. Each counts the bytes
   * at the end of what was written, or returns -1 if this stream never loses any.
   *
   * Unsent bytes may be waiting for the other process to read. A send completes only when none of
   * its bytes are unsent, so the descriptor should not poll as writable while any are.
   * Unacknowledged bytes have not reached the other host. Closing waits up to a second for those of
   * completed sends. */
  int64_t (*unsent)(plait_kit_stream* stream);
  int64_t (*unacknowledged)(plait_kit_stream* stream);

  /* Runs a collective that your `supports` has claimed, in rounds from 0. A round may start
   * sends and receives with plait_kit_send and plait_kit_receive. Return PLAIT_PENDING to get
   * another round when they have all succeeded, or else the task's status. The kit completes the
   * task. */
  plait_status (*collective)(plait_transport* transport, const plait_task* task, int round);

  /* Flow control, on which all ranks must agree. A message of up to `eager_bytes` leaves at once,
   * as long as the peer then holds at most `window_bytes` of this rank's that it has not received.
   * Any other waits at the sender for its receive, and costs the peer under 200 bytes meanwhile. */
  uint32_t eager_bytes;  /* Default: 512 KiB. */
  uint32_t window_bytes; /* Default: 4 MiB. */
} plait_kit_backend;

/* ---- The functions of plait_plugin ----------------------------------------------------------- */

/* Connects every pair of ranks. `backend` is copied. */
plait_status plait_kit_open(const plait_host* host, const plait_kit_backend* backend,
                            const plait_setup* setup, plait_transport** transport);
/* In place of that, if you connect the ranks in your own way. `streams` has one for each rank, and
 * this rank's is {-1, NULL}. The kit owns them from here on, even if this fails. */
plait_status plait_kit_adopt(const plait_host* host, const plait_kit_backend* backend, int32_t rank,
                             int32_t size, plait_kit_stream* streams, plait_transport** transport);
/* Only connects, if you move the data in your own way. It fills `streams`, as plait_kit_adopt takes
 * them, and you own them. If it fails, none is open. */
plait_status plait_kit_connect(const plait_host* host, const plait_kit_backend* backend,
                               const plait_setup* setup, plait_kit_stream* streams);

void plait_kit_close(plait_transport* transport);
void plait_kit_post(plait_transport* transport, const plait_task* const* tasks, uint64_t count);
int32_t plait_kit_progress(plait_transport* transport);
void plait_kit_abort(plait_transport* transport);
int32_t plait_kit_arm(plait_transport* transport);
/* Takes back a receive that has not matched, or a send that has not started. */
void plait_kit_cancel(plait_transport* transport, const plait_task* task);
void plait_kit_fail_peer(plait_transport* transport, int32_t peer);

/* ---- For your own collectives ---------------------------------------------------------------- */

int32_t plait_kit_rank(const plait_transport* transport);
int32_t plait_kit_size(const plait_transport* transport);

/* Only within `collective`, and with another rank. These match in order by peer, and never match
 * the core's or the user's messages. */
void plait_kit_send(plait_transport* transport, int32_t peer, const void* data, uint64_t bytes);
void plait_kit_receive(plait_transport* transport, int32_t peer, void* data, uint64_t bytes);
/* Memory that lasts until the collective ends. Every round gets the same, so each must ask for the
 * same size. Null if memory has run out, which fails the collective. */
void* plait_kit_workspace(plait_transport* transport, uint64_t bytes);

/* ---- For streams that are sockets, Unix or TCP ----------------------------------------------- */

/* Makes a stream socket that does not block, is closed on exec, and suits the functions below. */
int plait_kit_socket_open(plait_kit_stream* stream, int family);
void plait_kit_socket_close(plait_kit_stream* stream);
int64_t plait_kit_socket_unsent(plait_kit_stream* stream);
int64_t plait_kit_socket_unacknowledged(plait_kit_stream* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* PLAIT_KIT_H_ */
