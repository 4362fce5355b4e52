#include "core/net/local_socket.h"

#include <sys/un.h>
#include <unistd.h>

namespace plait::core {
namespace {

class LocalName {
 public:
  LocalName(const Address& address, bool wildcard) {
    const std::string name =
        Cat("plait/", wildcard ? Cat("*:", address.host_port().port) : address.ToString());
    const size_t bytes = name.copy(&name_.sun_path[1], sizeof(name_.sun_path) - 1);
    length_ = offsetof(sockaddr_un, sun_path) + 1 + bytes;
  }

  // `attach` is bind or connect.
  Descriptor Open(int (*attach)(int, const sockaddr*, socklen_t)) const {
    Descriptor socket(
        [] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
    if (socket && attach(socket.get(), reinterpret_cast<const sockaddr*>(&name_), length_) != 0) {
      const int error = errno;
      socket = {};
      errno = error;
    }
    return socket;
  }

 private:
  sockaddr_un name_{.sun_family = AF_UNIX};
  socklen_t length_;
};

}  // namespace

Descriptor ListenLocally(const Address& address) {
  Descriptor socket = LocalName(address, address.wildcard()).Open(bind);
  if (!socket && errno == EADDRINUSE) FailToListen(address);
  if (!socket || listen(socket.get(), SOMAXCONN) != 0) {
    FailWithErrno("cannot listen on a Unix socket");
  }
  return socket;
}

Descriptor DialLocally(const Address& address) {
  Descriptor socket = LocalName(address, false).Open(connect);
  if (!socket && errno == ECONNREFUSED) {
    socket = LocalName(address, true).Open(connect);
    // Asking costs more than connecting, and a listener ignores a caller that says nothing.
    if (socket && !address.own()) {
      socket = {};
      errno = ECONNREFUSED;
    }
  }
  if (socket && !PeerIsOwnUser(socket)) {
    socket = {};
    errno = ECONNREFUSED;
  }
  return socket;
}

bool PeerIsOwnUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

}  // namespace plait::core
