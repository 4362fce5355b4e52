// Who may be handed the shared memory. The test plays the core, and a rank 1 that is not one.
#include "plugins/shm/attach.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <array>
#include <cstring>

#include <gtest/gtest.h>

namespace plait::shm {
namespace {

constexpr uint64_t kToken = 1234;
constexpr uid_t kNobody = 65534;

// Asks as rank 1 would. Exits with 0 if it is given anything.
[[noreturn]] void Ask(const SocketName& listener, uint64_t token) {
  const int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  if (connect(fd, listener.address(), sizeof(listener.name)) != 0) _exit(2);
  std::array<uint64_t, 2> hello{token, 1};
  iovec part{hello.data(), sizeof(hello)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  const msghdr header{.msg_iov = &part,
                      .msg_iovlen = 1,
                      .msg_control = control.data(),
                      .msg_controllen = control.size()};
  *CMSG_FIRSTHDR(&header) = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int own_heap = memfd_create("heap", 0);
  std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header)), &own_heap, sizeof(int));
  sendmsg(fd, &header, MSG_NOSIGNAL);
  _exit(recv(fd, hello.data(), sizeof(hello), 0) > 0 ? 0 : 1);
}

struct Core : plait_setup {
  static Core& Of(const plait_setup* setup) {
    return *const_cast<Core*>(static_cast<const Core*>(setup));
  }

  uid_t user;
  uint64_t token;
  pid_t caller = 0;
  int status = -1;
};

bool IsAdmitted(uid_t user, uint64_t token) {
  static const File own_heap(memfd_create("heap", MFD_CLOEXEC));
  static constexpr plait_shared_heap kHeap{.descriptor = [] { return own_heap.get(); }};
  heap = &kHeap;
  Core core{{.rank = 0, .size = 2}, user, token};
  core.allgather = [](const plait_setup* setup, const void* blob, uint64_t bytes, plait_sink sink,
                      void* context) -> plait_status {
    Core& self = Core::Of(setup);
    const Contact second{.token = kToken};
    sink(context, blob, bytes);
    sink(context, &second, sizeof(second));
    self.caller = fork();
    if (self.caller != 0) return PLAIT_OK;
    if (setuid(self.user) != 0) _exit(2);
    Ask(static_cast<const Contact*>(blob)->listener, self.token);
  };
  core.check = [](const plait_setup* setup) -> plait_status {
    Core& self = Core::Of(setup);
    return waitpid(self.caller, &self.status, WNOHANG) == 0 ? PLAIT_OK : PLAIT_ERROR_PEER_LOST;
  };
  try {
    uint64_t own_token = 0;
    Attach(core, 4096, own_token);
    waitpid(core.caller, &core.status, 0);
  } catch (const HostFailure&) {
    EXPECT_EQ(core.status, W_EXITCODE(1, 0)) << "the caller should have been turned away";
  }
  return core.status == 0;
}

TEST(Attach, NeedsTheGroupsToken) {
  EXPECT_TRUE(IsAdmitted(geteuid(), kToken));
  EXPECT_FALSE(IsAdmitted(geteuid(), kToken + 1));
}

TEST(Attach, RefusesAnotherUserEvenWithTheToken) {
  if (seteuid(kNobody) != 0 || seteuid(getuid()) != 0 || getuid() == kNobody) {
    GTEST_SKIP() << "only root can start a process as another user";
  }
  EXPECT_FALSE(IsAdmitted(kNobody, kToken));
}

}  // namespace

Placement OwnPlacement(const plait_setup& /*setup*/) { return {}; }

}  // namespace plait::shm
