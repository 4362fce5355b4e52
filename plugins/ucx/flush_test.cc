// Closing a group while its TCP connection is reset.
#include <dlfcn.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <functional>
#include <optional>

#include "testing/harness/engines.h"

namespace {

// Runs in place of each write to a TCP socket, and is given that write.
using Interceptor = std::function<ssize_t(int fd, const std::function<ssize_t()>& write)>;
std::atomic<const Interceptor*> interceptor = nullptr;

ssize_t Intercept(int fd, const std::function<ssize_t()>& write) {
  int protocol = 0;
  socklen_t bytes = sizeof(protocol);
  getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &bytes);
  const Interceptor* const current = interceptor;
  return current != nullptr && protocol == IPPROTO_TCP ? (*current)(fd, write) : write();
}

}  // namespace

extern "C" [[gnu::visibility("default")]] ssize_t send(int fd, const void* data, size_t bytes,
                                                       int flags) {
  static const auto real = reinterpret_cast<decltype(&send)>(dlsym(RTLD_NEXT, "send"));
  return Intercept(fd, [&] { return real(fd, data, bytes, flags); });
}

extern "C" [[gnu::visibility("default")]] ssize_t sendmsg(int fd, const msghdr* message,
                                                          int flags) {
  static const auto real = reinterpret_cast<decltype(&sendmsg)>(dlsym(RTLD_NEXT, "sendmsg"));
  return Intercept(fd, [&] { return real(fd, message, flags); });
}

namespace plait::testing {
namespace {

// Both ranks ask for a flush at once. Rank 1 answers, and dies with a reset. Rank 0 then reads the
// request and the answer together, and cannot write an answer of its own.
TEST(UcxFlush, SurvivorOutlivesAResetWhileBothEndsClose) {
  const Signals signals;
  EXPECT_TRUE(RunRanks(2, [&](GroupConfig config) {
    setenv("UCX_TLS", "tcp", 1);
    config.backend = "ucx";
    std::optional<Group> world = Group::Create(config);
    const int self = world->rank();
    const auto meet = [&](const std::string& step) {
      signals.Set(step + std::to_string(self));
      signals.Wait(step + std::to_string(1 - self));
    };
    EXPECT_TRUE(conformance::PassesAround(*world, 1));
    meet("idle");

    int writes = 0;
    const Interceptor in_step = [&](int fd, const std::function<ssize_t()>& write) {
      if (++writes == 1) meet("closing");
      const ssize_t written = write();
      if (self == 0 && writes == 1) {
        pollfd reset{.fd = fd};
        EXPECT_EQ(poll(&reset, 1, 60000), 1);
      } else if (self == 1 && writes == 1) {
        pollfd request{.fd = fd, .events = POLLIN};
        poll(&request, 1, 60000);
      } else if (self == 1) {
        const linger reset{.l_onoff = 1, .l_linger = 0};
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
        _exit(0);
      }
      return written;
    };
    interceptor = &in_step;
    world.reset();
    interceptor = nullptr;
    EXPECT_EQ(self, 0) << "rank 1 never answered";
    EXPECT_GE(writes, 2) << "rank 0 never tried to answer";
  }));
}

}  // namespace
}  // namespace plait::testing
