// What the tests of growing a group share.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <functional>
#include <vector>

#include <gmock/gmock.h>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"
#include "testing/plugins/wrapper.h"

namespace plait::testing {

using namespace std::chrono_literals;
using ::testing::ElementsAre;

// Lets one process wait for others. Make it before forking them.
class Signal {
 public:
  Signal() { EXPECT_EQ(pipe(ends_.data()), 0); }
  ~Signal() { close(ends_[0]), close(ends_[1]); }
  void Give(int times = 1) const {
    for (; times > 0; --times) EXPECT_EQ(write(ends_[1], "!", 1), 1);
  }
  void Take() const {
    char byte = 0;
    EXPECT_EQ(read(ends_[0], &byte, 1), 1);
  }

 private:
  std::array<int, 2> ends_{};
};

// Each member's `name`, in the order of the ranks.
inline std::vector<int> Names(const Group& group, int name) {
  std::vector<int> names(group.size());
  group.Run(Allgather(&name, names.data(), 1));
  return names;
}

inline void AwaitWaiting(const Group& group, int count = 1) {
  while (group.Waiting(40s) < count) ASSERT_EQ(group.LostRanks().size(), 0);
}

// Admits `count` processes at once.
inline Group Grown(const Group& group, int count = 1, std::chrono::milliseconds timeout = {}) {
  AwaitWaiting(group, count);
  return group.Admit(timeout);
}

inline Group Shrunk(const Group& group, std::chrono::milliseconds timeout = {}) {
  EXPECT_ANY_THROW(group.Run(Op(PLAIT_BARRIER).Timeout(timeout.count() != 0 ? timeout : 40s)));
  return group.Shrink({.timeout = timeout});
}

// The backend "hooked" is the example, but that it first calls this whenever it opens.
inline std::function<plait_status()> on_open;

inline void RegisterHookedBackend() {
  static Wrapped wrapped;
  static plait_plugin plugin;
  Check(plait_backend_register([](const plait_host* host) -> const plait_plugin* {
    wrapped = WrapExample(host, host->complete);
    plugin = *wrapped.inner;
    plugin.name = "hooked";
    plugin.open = [](const plait_setup* setup, plait_transport** transport) {
      const plait_status status = on_open ? on_open() : PLAIT_OK;
      if (status != PLAIT_OK) return wrapped.host->fail(status, "no link");
      return wrapped.inner->open(setup, transport);
    };
    return &plugin;
  }));
}

class Growth : public ::testing::TestWithParam<std::string> {
 protected:
  static void SetUpTestSuite() { RegisterHookedBackend(); }
  void TearDown() override {
    for (const pid_t child : children_) {
      const int status = Reap(child);
      EXPECT_TRUE(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)) << status;
    }
  }

  pid_t Start(const std::function<void()>& body) { return children_.emplace_back(Fork(body)); }
  // A listening job of `size`. `body` gets each one's group and first rank.
  std::vector<pid_t> StartJob(int size, const std::function<void(Group, int)>& body,
                              GroupConfig config = {}) {
    std::vector<pid_t> pids;
    for (int rank = 0; rank < size; ++rank) {
      pids.push_back(Start([&] {
        config.timeout = 40s, config.rendezvous = url, config.rank = rank, config.size = size;
        Group world = Group::Create(config);
        world.Listen();
        world.Barrier();
        body(std::move(world), rank);
      }));
    }
    return pids;
  }
  Group Join(int rank = PLAIT_ANY_RANK, GroupConfig config = {}) const {
    if (config.timeout.count() == 0) config.timeout = 40s;
    config.rendezvous = url, config.rank = rank, config.size = 1;
    return Group::Join(config);
  }
  static void AwaitStop(pid_t child) {
    siginfo_t info{};
    ASSERT_EQ(waitid(P_PID, child, &info, WSTOPPED), 0);
  }

  const std::string url = GetParam() == "tcp" ? FreshTcpUrl() : "file://" + FreshPath();

 private:
  std::vector<pid_t> children_;
};

}  // namespace plait::testing
