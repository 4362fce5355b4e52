/* Closing a socket without losing what was sent.
 *
 * A closed TCP socket resets its connection if it has unread input, or if any comes later. That
 * drops the output that it still holds, which may be waiting for the peer to read. So the kit
 * completes a send only once it is inside the peer's receive window, and before closing waits for
 * the peer's kernel to acknowledge it. A Unix socket writes straight into the peer's queue.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* NOLINT: SOCK_CLOEXEC and TCP's options. */
#endif

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "plait/kit.h"

int plait_kit_socket_open(plait_kit_stream* stream, int family) {
  const int fd = stream->descriptor = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return -1;
  if (family != AF_INET && family != AF_INET6) return 0;
  /* With TCP_NOTSENT_LOWAT, the socket polls as writable only when nothing is unsent. Accepted
   * sockets inherit both options from their listener. */
  const int one = 1;
  if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &one, sizeof(one)) != 0) return -1;
  return setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &one, sizeof(one));
}

/* Reads what has come, so that the peer sees the stream end in good order. */
void plait_kit_socket_close(plait_kit_stream* stream) {
  char unwanted[4096];
  int left = 0;
  if (ioctl(stream->descriptor, FIONREAD, &left) != 0) left = 0;
  for (ssize_t got = 1; left > 0 && got > 0; left -= (int)got) {
    got = recv(stream->descriptor, unwanted, sizeof(unwanted), MSG_DONTWAIT);
  }
  close(stream->descriptor);
}

int64_t plait_kit_socket_unsent(plait_kit_stream* stream) {
  int bytes = 0;
  return ioctl(stream->descriptor, SIOCOUTQNSD, &bytes) == 0 ? bytes : -1;
}

int64_t plait_kit_socket_unacknowledged(plait_kit_stream* stream) {
  if (plait_kit_socket_unsent(stream) < 0) return -1;
  /* After a reset, nothing more will be acknowledged. */
  if (poll(&(struct pollfd){.fd = stream->descriptor}, 1, 0) > 0) return 0;
  int bytes = 0;
  return ioctl(stream->descriptor, SIOCOUTQ, &bytes) == 0 ? bytes : -1;
}
