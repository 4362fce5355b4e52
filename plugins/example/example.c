/* A whole backend, written to be read: Unix sockets between the processes of one host.
 *
 * This file only makes byte streams. The kit (plait/kit.h) turns them into tagged sends and
 * receives, and the core builds every collective from those. No function here may block. Each fails
 * as a system call does, with -1 and errno, and the kit then closes the stream.
 */
#ifndef __cplusplus
#define _GNU_SOURCE /* NOLINT: accept4 and struct ucred. */
#endif

#include <errno.h>
#include <stddef.h>
#include <sys/socket.h>
#include <unistd.h>

#include "plait/kit.h"

static const plait_host* host;

/* The kernel picks a name that is in no directory, so nothing is left behind. A transport between
 * hosts would listen at setup->address. */
static int stream_listen(const plait_setup* setup, plait_kit_stream* listener,
                         plait_kit_address* address) {
  (void)setup;
  const struct sockaddr unnamed = {.sa_family = AF_UNIX};
  if (plait_kit_socket_open(listener, AF_UNIX) != 0 ||
      bind(listener->descriptor, &unnamed, sizeof(sa_family_t)) != 0 ||
      listen(listener->descriptor, SOMAXCONN) != 0) {
    return -1;
  }
  return getsockname(listener->descriptor, (struct sockaddr*)address->data, &address->bytes);
}

static int stream_connect(const plait_kit_address* address, plait_kit_stream* stream) {
  if (plait_kit_socket_open(stream, AF_UNIX) != 0) return -1;
  return connect(stream->descriptor, (const struct sockaddr*)address->data, address->bytes);
}

/* Turns other users away. The kit then checks that the caller is a rank of this group. */
static int stream_accept(plait_kit_stream* listener, plait_kit_stream* stream) {
  stream->descriptor = accept4(listener->descriptor, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (stream->descriptor < 0) return -1;
  struct ucred caller;
  socklen_t bytes = sizeof(caller);
  if (getsockopt(stream->descriptor, SOL_SOCKET, SO_PEERCRED, &caller, &bytes) != 0) return -1;
  if (caller.uid == geteuid()) return 0;
  errno = ECONNABORTED;
  return -1;
}

static ssize_t stream_read(plait_kit_stream* stream, struct iovec* parts, int count) {
  struct msghdr message = {.msg_iov = parts, .msg_iovlen = (size_t)count};
  return recvmsg(stream->descriptor, &message, 0);
}

/* With writev, a peer that has gone would raise SIGPIPE in the application. */
static ssize_t stream_write(plait_kit_stream* stream, struct iovec* parts, int count) {
  const struct msghdr message = {.msg_iov = parts, .msg_iovlen = (size_t)count};
  return sendmsg(stream->descriptor, &message, MSG_NOSIGNAL);
}

static plait_status plugin_open(const plait_setup* setup, plait_transport** transport) {
  static const plait_kit_backend backend = {
      .listen = stream_listen,
      .connect = stream_connect,
      .accept = stream_accept,
      .read = stream_read,
      .write = stream_write,
      .close = plait_kit_socket_close,
      /* Unix sockets could do without these two, but TCP would lose completed sends. */
      .unsent = plait_kit_socket_unsent,
      .unacknowledged = plait_kit_socket_unacknowledged,
  };
  return plait_kit_open(host, &backend, setup, transport);
}

const plait_plugin* plait_plugin_entry(const plait_host* table) {
  static const plait_plugin plugin = {
      .struct_size = sizeof(plait_plugin),
      .abi_major = PLAIT_ABI_MAJOR,
      .abi_minor = PLAIT_ABI_MINOR,
      .name = "example",
      .version = "0.1.0",
      .wire_version = PLAIT_KIT_WIRE_VERSION,
      .capabilities = PLAIT_KIT_CAPABILITIES | PLAIT_CAPABILITY_CLOSE_ON_EXEC,
      .open = plugin_open,
      .close = plait_kit_close,
      .post = plait_kit_post,
      .progress = plait_kit_progress,
      .abort = plait_kit_abort,
      .arm = plait_kit_arm,
      .cancel = plait_kit_cancel,
      .fail_peer = plait_kit_fail_peer,
  };
  host = table;
  return &plugin;
}
