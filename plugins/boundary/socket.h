// Unix sockets with random names, between the ranks of one host.
#pragma once

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "plugins/boundary/file.h"

namespace plait::plugin {

inline uint64_t RandomWord() {
  uint64_t word = 0;
  if (getrandom(&word, sizeof(word), 0) != sizeof(word)) FailWithErrno("cannot get random bytes");
  return word;
}

// In Linux's abstract namespace, so that it leaves nothing behind.
struct SocketName {
  static SocketName Random(const std::string& prefix) {
    SocketName result{{.sun_family = AF_UNIX}};
    std::ranges::copy(prefix + std::to_string(RandomWord()), &result.name.sun_path[1]);
    return result;
  }
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name;
};

// The socket is non-blocking.
inline File Socket(int type) {
  const int flags = SOCK_CLOEXEC | SOCK_NONBLOCK;
  return File(CheckErrno(socket(AF_UNIX, type | flags, 0), "cannot make a Unix socket"));
}

inline File Bound(int type, const SocketName& name) {
  File socket = Socket(type);
  CheckErrno(bind(socket.get(), name.address(), sizeof(name.name)), "cannot bind a Unix socket");
  return socket;
}

}  // namespace plait::plugin
