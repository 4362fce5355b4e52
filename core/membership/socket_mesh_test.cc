#include "core/membership/socket_mesh.h"

#include <sys/socket.h>

#include <csignal>

#include "core/membership/membership.h"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 32;

int Connections() {
  int count = 0;
  for (int fd = 3; fd < 1024; ++fd) {
    sockaddr_storage peer{};
    socklen_t length = sizeof(peer);
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &length) == 0) ++count;
  }
  return count;
}

TEST(Mesh, DeathReachesRanksThatAreNotNeighbors) {
  const auto result = RunRanks(kRanks, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    // 2 log2 N - 1 neighbors, and either side may have dialed.
    EXPECT_LE(Connections(), 2 * 9);
    world.Barrier();
    if (config.rank == 5) std::raise(SIGKILL);
    EXPECT_TRUE(FailsWith(
        [&] {
          for (int call = 0; call < 2; ++call) world.Barrier();
        },
        PLAIT_ERROR_PEER_LOST, {"rank 5 died"}));
    const Group survivors = world.Shrink();
    EXPECT_EQ(survivors.size(), kRanks - 1);
    survivors.Barrier();
  });
  EXPECT_STREQ(result.message(), "rank 5 was killed by SIGKILL. ");
}

TEST(Mesh, StaysConnectedWhenAllNeighborsHaveLeft) {
  const std::string url = "file://" + FreshPath();
  const auto result = RunRanks(16, [&](const GroupConfig& config) {
    std::optional<Group> world = Group::Create(config);
    // Five is no power of two, in either direction.
    if (config.rank != 0 && config.rank != 5) world.reset();
    Store store = Store::Open(url);
    if (store.Add("ready", 1) == 16) store.Set("go", "");
    if (!world) return;
    store.Wait("go", 30s);
    if (config.rank == 5) std::raise(SIGKILL);
    int value = 0;
    EXPECT_TRUE(
        FailsWith([&] { world->Run(Recv(&value, 1, 5)); }, PLAIT_ERROR_PEER_LOST, {"rank 5 died"}));
  });
  EXPECT_STREQ(result.message(), "rank 5 was killed by SIGKILL. ");
}

// Rank 3's goodbye has no way to rank 0, whose ring then closes on a process that is gone.
TEST(Mesh, LostGoodbyeIsNoDeath) {
  for (const bool exits : {true, false}) {
    const std::string url = "file://" + FreshPath();
    EXPECT_TRUE(RunRanks(6, [&](const GroupConfig& config) {
      std::optional<Group> world = Group::Create(config);
      const Group keeps_mesh = exits ? Group(nullptr) : world->Subgroup({config.rank});
      Store store = Store::Open(url);
      if (config.rank % 3 != 0) world.reset();
      if (store.Add("ready", 1) == 6) store.Set("go", "");
      store.Wait("go", 30s);
      if (config.rank != 0) {
        world.reset();
        if (!exits) store.Wait("end", 30s);
        return;
      }
      int value = 0;
      EXPECT_TRUE(FailsWith([&] { world->Run(Recv(&value, 1, 3)); }, PLAIT_ERROR_PEER_LOST,
                            {"left the group"}));
      store.Set("end", "");
    }));
  }
}

}  // namespace
}  // namespace plait::testing
