// A scheduler stops every rank for longer than the timeout.
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeout = 2s;

// Rank 0 waits for rank 1, which stops itself on the way.
void Suspend(const std::function<void(const GroupConfig&)>& body) {
  const std::string url = FreshTcpUrl();
  std::array<pid_t, 2> ranks{};
  for (int rank = 0; rank < 2; ++rank) {
    ranks[rank] =
        Fork([&] { body({.timeout = kTimeout, .rendezvous = url, .rank = rank, .size = 2}); });
  }
  ASSERT_EQ(waitpid(ranks[1], nullptr, WUNTRACED), ranks[1]);
  kill(ranks[0], SIGSTOP);
  std::this_thread::sleep_for(kTimeout + 200ms);
  for (const pid_t rank : ranks) kill(rank, SIGCONT);
  for (const pid_t rank : ranks) EXPECT_EQ(Reap(rank), 0);
}

// Gives rank 0 time to begin its wait, and after the suspension to look at its deadline.
void StopOnTheWay() {
  std::this_thread::sleep_for(100ms);
  std::raise(SIGSTOP);
  std::this_thread::sleep_for(400ms);
}

TEST(Suspension, DoesNotCountTowardACollectivesDeadline) {
  Suspend([](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const auto start = Deadline();
    if (config.rank == 1) StopOnTheWay();
    world.Barrier();
    EXPECT_LT(Deadline() - start, kTimeout);
    // Deadlines still pass afterwards.
    int value = 0;
    EXPECT_TRUE(FailsWith([&] { world.Run(Recv(&value, 1, 1 - config.rank).Timeout(50ms)); },
                          PLAIT_ERROR_TIMEOUT, {}));
    world.Barrier();
  });
}

TEST(Suspension, DoesNotCountTowardStartUp) {
  Suspend([](const GroupConfig& config) {
    if (config.rank == 1) StopOnTheWay();
    Group::Create(config).Barrier();
  });
}

}  // namespace
}  // namespace plait::testing
