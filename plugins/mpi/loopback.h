// Keeps a child process on the loopback interface. mpirun listens on every address, whatever its
// settings say, so a seccomp filter asks this process to make its IP sockets for it.
#pragma once

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <bit>
#include <cstddef>
#include <iterator>

#include "plugins/boundary/file.h"

namespace plait::mpi {

using plugin::CheckErrno;
using plugin::File;

// Confines the calling thread for good, and all that it starts. The descriptor becomes readable
// when one of them wants an IP socket. Once it is closed, they get no more.
inline File ConfineThisThread() {
  static_assert(std::endian::native == std::endian::little, "The filter reads half an argument.");
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_INET, 1, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_INET6, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program{std::size(filter), filter};
  constexpr char kWhat[] = "cannot confine mpirun to loopback with seccomp";
  CheckErrno(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), kWhat);
  return File(CheckErrno(
      syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program),
      kWhat));
}

// Answers one such request with a socket that is bound to the loopback interface.
inline void ServeSocket(const File& requests) {
  // A request vanishes if a signal interrupts its caller, who then asks again.
  seccomp_notif request{};
  if (ioctl(requests.get(), SECCOMP_IOCTL_NOTIF_RECV, &request) < 0) return;
  const auto& arguments = request.data.args;
  const File made(socket(arguments[0], arguments[1] | SOCK_CLOEXEC, arguments[2]));
  seccomp_notif_resp response{.id = request.id};
  if (made.get() >= 0) {
    CheckErrno(setsockopt(made.get(), SOL_SOCKET, SO_BINDTODEVICE, "lo", sizeof("lo")),
               "cannot bind mpirun's socket to loopback");
    seccomp_notif_addfd added{.id = request.id, .srcfd = static_cast<__u32>(made.get())};
    if (arguments[1] & SOCK_CLOEXEC) added.newfd_flags = O_CLOEXEC;
    response.val = ioctl(requests.get(), SECCOMP_IOCTL_NOTIF_ADDFD, &added);
  }
  if (made.get() < 0 || response.val < 0) response = {.id = request.id, .error = -errno};
  ioctl(requests.get(), SECCOMP_IOCTL_NOTIF_SEND, &response);
}

}  // namespace plait::mpi
