#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

// A rank 0 of three whose progress can be followed.
class WatchedLeader {
 public:
  WatchedLeader(const std::string& url, const std::function<void(const GroupConfig&)>& body) {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe(ends.data()), 0);
    pid = Fork([&] {
      dup2(ends[1], STDERR_FILENO);
      setenv("PLAIT_DEBUG", "1", 1);
      body({.timeout = 30s, .rendezvous = url, .rank = 0, .size = 3});
    });
    close(ends[1]);
    log_.reset(fdopen(ends[0], "r"));
  }

  void AwaitCheckIn() {
    std::array<char, 256> line{};
    ASSERT_NE(std::fgets(line.data(), line.size(), log_.get()), nullptr);
    EXPECT_TRUE(Mentions(line.data(), {"has checked in"}));
  }

  pid_t pid;

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> log_{nullptr, std::fclose};
};

auto Expects(plait_status status, const std::string& words) {
  return [=](const GroupConfig& config) {
    EXPECT_TRUE(FailsWith([&] { Group::Create(config); }, status, {words}));
  };
}

void Joins(const GroupConfig& config) { Group::Create(config).Barrier(); }

pid_t Start(const std::string& url, int rank, int size,
            const std::function<void(const GroupConfig&)>& body) {
  return Fork([&] { body({.timeout = 30s, .rendezvous = url, .rank = rank, .size = size}); });
}

class Join : public ::testing::TestWithParam<std::string> {
 protected:
  const std::string url = GetParam() == "tcp" ? FreshTcpUrl() : "file://" + FreshPath();
};

TEST_P(Join, OneAddressServesManyGenerations) {
  EXPECT_TRUE(RunRanks(3, [&](GroupConfig config) {
    config.rendezvous = url;
    std::vector<Group> worlds;
    for (int generation = 0; generation < 10; ++generation) worlds.push_back(Group::Create(config));
    for (const Group& world : worlds) world.Barrier();
  }));
}

TEST_P(Join, RanksThatNeverArriveAreNamedByAll) {
  const auto names_them = Expects(PLAIT_ERROR_TIMEOUT, "ranks 2-4 never arrived");
  const pid_t leader = Start(url, 0, 5, names_them);
  const pid_t follower = Start(url, 1, 5, [&](GroupConfig config) {
    Store::Open(url).Wait("plait/world/ticket", 30s);
    config.timeout = 1s;
    names_them(config);
  });
  EXPECT_EQ(Reap(follower), 0);
  EXPECT_EQ(Reap(leader), 0);
}

TEST_P(Join, MissingRankZeroIsNamed) {
  EXPECT_TRUE(
      FailsWith([&] { Group::Create({.timeout = 50ms, .rendezvous = url, .rank = 1, .size = 2}); },
                PLAIT_ERROR_TIMEOUT, {"rank 0"}));
}

TEST_P(Join, DisagreementOnTheSizeFailsBoth) {
  const auto fails =
      Expects(PLAIT_ERROR_MISMATCH, "rank 1 says that the size is 3 but rank 0 says 2");
  for (const pid_t rank : {Start(url, 0, 2, fails), Start(url, 1, 3, fails)}) {
    EXPECT_EQ(Reap(rank), 0);
  }
}

TEST_P(Join, DuplicateRankFailsAll) {
  const auto fails = Expects(PLAIT_ERROR_MISMATCH, "two processes claim rank 1");
  for (const pid_t rank :
       {Start(url, 0, 3, fails), Start(url, 1, 3, fails), Start(url, 1, 3, fails)}) {
    EXPECT_EQ(Reap(rank), 0);
  }
}

TEST_P(Join, SecondRankZeroIsRefused) {
  const bool tcp = GetParam() == "tcp";
  const auto duplicate = Expects(PLAIT_ERROR_MISMATCH, "two processes claim rank 0");
  WatchedLeader leader(url, tcp ? Joins : std::function(duplicate));
  const pid_t follower = Start(url, 1, 3, tcp ? Joins : std::function(duplicate));
  leader.AwaitCheckIn();
  EXPECT_EQ(Reap(Start(url, 0, 3, tcp ? Expects(PLAIT_ERROR_SYSTEM, url.substr(6)) : duplicate)),
            0);
  if (tcp) EXPECT_EQ(Reap(Start(url, 2, 3, Joins)), 0);
  EXPECT_EQ(Reap(leader.pid), 0);
  EXPECT_EQ(Reap(follower), 0);
}

TEST_P(Join, AnotherJobsRankIsTurnedAwayAndThisJobGoesOn) {
  const auto in_job = [](const char* id, const std::function<void(const GroupConfig&)>& body) {
    return [=](const GroupConfig& config) {
      setenv("PLAIT_JOB_ID", id, 1);
      body(config);
    };
  };
  const pid_t leader = Start(url, 0, 2, in_job("a", Joins));
  EXPECT_EQ(Reap(Start(url, 1, 2, in_job("b", Expects(PLAIT_ERROR_MISMATCH, "another job")))), 0);
  EXPECT_EQ(Reap(Start(url, 1, 2, in_job("a", Joins))), 0);
  EXPECT_EQ(Reap(leader), 0);
}

TEST_P(Join, RunningOutOfDescriptorsNamesTheLimit) {
  if (kSanitized) GTEST_SKIP() << "UBSan needs descriptors of its own";
  constexpr int kSize = 12;
  std::vector<pid_t> ranks{Start(url, 0, kSize, [](const GroupConfig& config) {
    const rlim_t most = open("/dev/null", O_RDONLY) + 16;
    const rlimit files{most, most};
    setrlimit(RLIMIT_NOFILE, &files);
    Expects(PLAIT_ERROR_LIMIT, "ulimit -n")(config);
  })};
  while (std::ssize(ranks) < kSize) {
    ranks.push_back(Start(url, ranks.size(), kSize, [](GroupConfig config) {
      config.timeout = 3s;
      EXPECT_THROW(Group::Create(config), Error);
    }));
  }
  for (const pid_t rank : ranks) EXPECT_EQ(Reap(rank), 0);
}

TEST_P(Join, DeathOfAFollowerIsNamed) {
  WatchedLeader leader(url, Expects(PLAIT_ERROR_PEER_LOST, "rank 1 died during start-up"));
  const pid_t victim = Start(url, 1, 3, Joins);
  leader.AwaitCheckIn();
  kill(victim, SIGKILL);
  Reap(victim);
  EXPECT_EQ(Reap(leader.pid), 0);
}

TEST_P(Join, DeathOfRankZeroIsNamedAndItsRecordIsHarmless) {
  WatchedLeader victim(url, Joins);
  const pid_t follower =
      Start(url, 1, 3, Expects(PLAIT_ERROR_PEER_LOST, "rank 0 died during start-up"));
  victim.AwaitCheckIn();
  kill(victim.pid, SIGKILL);
  Reap(victim.pid);
  EXPECT_EQ(Reap(follower), 0);
  for (const pid_t rank : {Start(url, 1, 2, Joins), Start(url, 0, 2, Joins)}) {
    EXPECT_EQ(Reap(rank), 0);
  }
}

// Rank 1 passes the list of addresses on to ranks 9 and 10.
TEST_P(Join, RankThatStopsWithOthersDependingOnItIsNamed) {
  constexpr int kSize = 11;
  const auto names_it = Expects(PLAIT_ERROR_TIMEOUT, "ms: rank 1 did not respond");
  WatchedLeader leader(url, [&](GroupConfig config) {
    config.size = kSize;
    names_it(config);
  });
  const pid_t relay = Start(url, 1, kSize, names_it);
  leader.AwaitCheckIn();
  kill(relay, SIGSTOP);
  std::vector<pid_t> others{leader.pid};
  for (int rank = 2; rank < kSize; ++rank) {
    others.push_back(Start(url, rank, kSize, [&](GroupConfig config) {
      // The last to start ends the wait for all.
      if (rank == kSize - 1) config.timeout = 2s;
      names_it(config);
    }));
  }
  for (const pid_t rank : others) EXPECT_EQ(Reap(rank), 0);
  kill(relay, SIGKILL);
  Reap(relay);
}

INSTANTIATE_TEST_SUITE_P(Stores, Join, ::testing::Values("tcp", "file"),
                         [](const auto& info) { return info.param; });

TEST(Opening, FailureOnOneRankIsReportedByAll) {
  for (const char* fault : {"open_fails", "dies_in_open"}) {
    const bool dies = fault == std::string("dies_in_open");
    const auto fails = [&](GroupConfig config) {
      setenv("FAULT", fault, 1);
      config.backend = "faulty";
      (dies ? Expects(PLAIT_ERROR_PEER_LOST, "rank 1 died")
            : Expects(PLAIT_ERROR_SYSTEM, "failed to open on rank 1: no link"))(config);
    };
    const std::string url = FreshTcpUrl();
    const std::array ranks{Start(url, 0, 3, fails), Start(url, 1, 3, fails),
                           Start(url, 2, 3, fails)};
    EXPECT_EQ(Reap(ranks[0]), 0);
    EXPECT_EQ(Reap(ranks[1]), dies ? SIGKILL : 0);
    EXPECT_EQ(Reap(ranks[2]), 0);
  }
}

TEST(Opening, DifferentBackendsAreAMismatch) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    config.backend = config.rank == 0 ? "shm" : "example";
    Expects(PLAIT_ERROR_MISMATCH, "but rank 1 has the backend example (wire version 2)")(config);
  }));
}

}  // namespace
}  // namespace plait::testing
