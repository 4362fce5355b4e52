#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

// Returns what arrives next; empty once the connection is closed.
std::string Read(int fd, int timeout_ms) {
  pollfd watched{fd, POLLIN, 0};
  std::array<char, 256> data{};
  if (poll(&watched, 1, timeout_ms) <= 0) return "nothing";
  return {data.data(),
          static_cast<size_t>(std::max<ssize_t>(0, recv(fd, data.data(), data.size(), 0)))};
}

struct Listener {
  // Returns the connection.
  int Call() const {
    const int caller = socket(address.ss_family, SOCK_STREAM, 0);
    EXPECT_TRUE(connect(caller, reinterpret_cast<const sockaddr*>(&address), length) == 0)
        << "one of the rank's own listeners cannot be reached";
    return caller;
  }

  sockaddr_storage address{};
  socklen_t length = sizeof(address);
};

// This process's own TCP listeners, a plugin's among them.
std::vector<Listener> OwnListeners() {
  std::vector<Listener> listeners;
  for (int fd = STDERR_FILENO + 1; fd < 1024; ++fd) {
    Listener listener;
    int listens = 0;
    socklen_t flag_length = sizeof(listens);
    if (getsockname(fd, reinterpret_cast<sockaddr*>(&listener.address), &listener.length) == 0 &&
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &flag_length) == 0 && listens != 0 &&
        listener.address.ss_family != AF_UNIX) {
      listeners.push_back(listener);
    }
  }
  return listeners;
}

// Each listener gets a connection that stays silent. The core's listener sends a greeting, and is
// then sent junk too.
CONFORMANCE_TEST(TRU_1, StrangersAreDropped, .fewest_ranks = 2, .most_ranks = 3) {
  const Group& world = rank.world();
  const std::vector<Listener> listeners = OwnListeners();
  std::vector<pollfd> silent;
  for (const Listener& listener : listeners) silent.push_back({listener.Call(), POLLIN, 0});
  ASSERT_TRUE(poll(silent.data(), silent.size(), 30000) > 0) << "no listener greeted a caller";
  int junked = 0;
  for (size_t i = 0; i < listeners.size(); ++i) {
    if (!Read(silent[i].fd, 0).starts_with("PLAIT")) {
      // A device's library is not held to this. NCCL's listeners wait for a silent caller forever.
      if (rank.Has(PLAIT_CAPABILITY_ON_DEVICE)) close(silent[i].fd);
      continue;
    }
    const int caller = listeners[i].Call();
    EXPECT_TRUE(Read(caller, 30000).starts_with("PLAIT"))
        << "with one silent caller waiting, the core did not greet a second";
    const std::string junk(100, '?');
    EXPECT_EQ(send(caller, junk.data(), junk.size(), MSG_NOSIGNAL), 100)
        << "the core's listener took too few bytes from a caller";
    EXPECT_TRUE(Read(caller, 30000).empty()) << "a caller that sent junk was not dropped";
    ++junked;
  }
  EXPECT_TRUE(junked != 0) << "no listener greeted a caller as the core does";
  EXPECT_TRUE(IsUsable(world));
  EXPECT_TRUE(IsUsable(world.Split(0, -rank.number())));
}

CONFORMANCE_TEST(TRU_2, RankWithAnotherSecretCannotJoin, .fewest_ranks = 2, .most_ranks = 2) {
  if (rank.number() == 1) {
    const char* const given = std::getenv("PLAIT_JOB_SECRET");
    const std::string secret = given != nullptr ? given : "";
    rank.WaitForKey("plait/world/ticket");
    setenv("PLAIT_JOB_SECRET", "another job's", 1);
    const GroupConfig config = rank.config();
    EXPECT_TRUE(
        FailsWith([&] { Group::Create(config); }, PLAIT_ERROR_MISMATCH, {"PLAIT_JOB_SECRET"}));
    setenv("PLAIT_JOB_SECRET", secret.c_str(), 1);
  }
  EXPECT_TRUE(IsUsable(rank.world()));
}

}  // namespace
}  // namespace plait::conformance
