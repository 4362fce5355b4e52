/* The example backend, ported to TCP. It tests that the kit's close is safe there. */
#define _GNU_SOURCE /* NOLINT: accept4 and getaddrinfo. */

#include <errno.h>
#include <netdb.h>
#include <stddef.h>
#include <sys/socket.h>

#include "plait/kit.h"

static const plait_host* host;

/* The kernel picks the port. */
static int stream_listen(const plait_setup* setup, plait_kit_stream* listener,
                         plait_kit_address* address) {
  const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  struct addrinfo* own = NULL;
  if (getaddrinfo(setup->address, NULL, &hints, &own) != 0) {
    errno = EADDRNOTAVAIL;
    return -1;
  }
  const int bound = plait_kit_socket_open(listener, own->ai_family) == 0 &&
                    bind(listener->descriptor, own->ai_addr, own->ai_addrlen) == 0;
  freeaddrinfo(own);
  if (!bound || listen(listener->descriptor, SOMAXCONN) != 0) return -1;
  return getsockname(listener->descriptor, (struct sockaddr*)address->data, &address->bytes);
}

static int stream_connect(const plait_kit_address* address, plait_kit_stream* stream) {
  const struct sockaddr* name = (const struct sockaddr*)address->data;
  if (plait_kit_socket_open(stream, name->sa_family) != 0) return -1;
  return connect(stream->descriptor, name, address->bytes) == 0 || errno == EINPROGRESS ? 0 : -1;
}

static int stream_accept(plait_kit_stream* listener, plait_kit_stream* stream) {
  stream->descriptor = accept4(listener->descriptor, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  return stream->descriptor < 0 ? -1 : 0;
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
      .name = "tcp",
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
