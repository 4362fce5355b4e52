#include "plugins/gloo/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <memory>

#include "plait/kit.h"
#include "plugins/boundary/host.h"

namespace plait::gloo_plugin {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

// Not plait_kit_socket_open, whose TCP_NOTSENT_LOWAT would change when Gloo may write.
int Open(plait_kit_stream* stream, int family) {
  stream->descriptor = socket(family, SOCK_STREAM | kSocketFlags, 0);
  if (stream->descriptor < 0) return -1;
  const int on = 1;  // Accepted sockets inherit it.
  return setsockopt(stream->descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

int Listen(const plait_setup* setup, plait_kit_stream* listener, plait_kit_address* address) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* own = nullptr;
  if (getaddrinfo(setup->address, nullptr, &hints, &own) != 0) {
    errno = EADDRNOTAVAIL;
    return -1;
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(own, freeaddrinfo);
  if (Open(listener, own->ai_family) != 0 ||
      bind(listener->descriptor, own->ai_addr, own->ai_addrlen) != 0 ||
      listen(listener->descriptor, SOMAXCONN) != 0) {
    return -1;
  }
  return getsockname(listener->descriptor, reinterpret_cast<sockaddr*>(address->data),
                     &address->bytes);
}

int Connect(const plait_kit_address* address, plait_kit_stream* stream) {
  const auto* name = reinterpret_cast<const sockaddr*>(address->data);
  if (Open(stream, name->sa_family) != 0) return -1;
  return connect(stream->descriptor, name, address->bytes) == 0 || errno == EINPROGRESS ? 0 : -1;
}

int Accept(plait_kit_stream* listener, plait_kit_stream* stream) {
  stream->descriptor = accept4(listener->descriptor, nullptr, nullptr, kSocketFlags);
  return stream->descriptor < 0 ? -1 : 0;
}

ssize_t Read(plait_kit_stream* stream, iovec* parts, int count) {
  return readv(stream->descriptor, parts, count);
}

ssize_t Write(plait_kit_stream* stream, iovec* parts, int count) {
  const msghdr message{.msg_iov = parts, .msg_iovlen = static_cast<size_t>(count)};
  return sendmsg(stream->descriptor, &message, MSG_NOSIGNAL);
}

constexpr plait_kit_backend kTcp{.listen = Listen,
                                 .connect = Connect,
                                 .accept = Accept,
                                 .read = Read,
                                 .write = Write,
                                 .close = plait_kit_socket_close};

}  // namespace

std::vector<plugin::File> ConnectSockets(const plait_setup& setup) {
  std::vector<plait_kit_stream> streams(setup.size);
  std::vector<plugin::File> sockets;
  sockets.reserve(setup.size);
  plugin::CheckHost(plait_kit_connect(plugin::host, &kTcp, &setup, streams.data()));
  for (const plait_kit_stream& stream : streams) sockets.emplace_back(stream.descriptor);
  return sockets;
}

}  // namespace plait::gloo_plugin
