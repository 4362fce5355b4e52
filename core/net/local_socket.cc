#include "core/net/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <string>

namespace plait::core {
namespace {

// `attach` is bind or connect.
Descriptor OpenUnix(std::string_view name, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t bytes = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + bytes;
  Descriptor socket(
      [] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (socket && attach(socket.get(), reinterpret_cast<sockaddr*>(&address), length) != 0) return {};
  return socket;
}

std::string TwinName(const Address& address, bool wildcard) {
  return Cat("plait/", wildcard ? Cat("*:", address.host_port().port) : address.ToString());
}

}  // namespace

Descriptor ListenUnix(std::string_view name) {
  Descriptor socket = OpenUnix(name, bind);
  if (socket && listen(socket.get(), SOMAXCONN) != 0) return {};
  return socket;
}

Descriptor DialUnix(std::string_view name) {
  Descriptor socket = OpenUnix(name, connect);
  if (!socket || PeerIsOwnUser(socket)) return socket;
  errno = ECONNREFUSED;
  return {};
}

Descriptor ListenLocally(const Address& address) {
  Descriptor socket = ListenUnix(TwinName(address, address.wildcard()));
  if (!socket && errno == EADDRINUSE) FailToListen(address);
  if (!socket) FailWithErrno("cannot listen on a Unix socket");
  return socket;
}

Descriptor DialLocally(const Address& address) {
  Descriptor socket = DialUnix(TwinName(address, false));
  if (socket || errno != ECONNREFUSED) return socket;
  socket = DialUnix(TwinName(address, true));
  // Dial first, since own() costs more. A listener ignores a connection that says nothing.
  if (!socket || address.own()) return socket;
  errno = ECONNREFUSED;
  return {};
}

bool PeerIsOwnUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

}  // namespace plait::core
