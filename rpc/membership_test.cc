// Workers that come and go. churn_test.cc has them do so at random, under traffic.
#include <sys/wait.h>

#include <csignal>

#include "testing/harness/engines.h"
#include "testing/rpc/test_worker.h"

namespace plait::rpc {
namespace {

using namespace plait::testing;
using namespace std::chrono_literals;

// Each test has a job of its own, at a file or at a port.
class JobTest : public ::testing::Test {
 protected:
  explicit JobTest(bool is_tcp = true)
      : config_{.timeout = 30s, .rendezvous = is_tcp ? FreshTcpUrl() : "file://" + FreshPath()} {}

  void TearDown() override { ReapAll(); }
  void ReapAll() {
    for (const pid_t child : std::exchange(children_, {})) EXPECT_EQ(Reap(child), 0);
  }
  void Spawn(const std::function<void()>& body) { children_.push_back(Fork(body)); }

  const GroupConfig config_;
  const Signals signals_;

 private:
  std::vector<pid_t> children_;
};

struct Membership : JobTest, ::testing::WithParamInterface<bool> {
  Membership() : JobTest(GetParam()) {}
};
using StoppedWorker = JobTest;

INSTANTIATE_TEST_SUITE_P(, Membership, ::testing::Bool(),
                         [](const auto& tcp) { return tcp.param ? "Tcp" : "File"; });

::testing::AssertionResult ComesToSee(TestWorker& worker, size_t count) {
  return Eventually([&] { return worker->workers().size() == count; });
}

std::string Echo(TestWorker& worker, int32_t callee, const std::string& text) {
  return worker->Call(callee, "echo", {text}).Wait().bytes;
}

TEST_P(Membership, WorkersThatStartAtOnceMakeOneJob) {
  const std::map<int32_t, std::string> all{{2, "w2"}, {5, "w5"}, {7, "w7"}, {900, "w900"}};
  for (const auto& each : all) {
    Spawn([&, id = each.first] {
      TestWorker worker(id, config_);
      EXPECT_EQ(worker->self(), id);
      ASSERT_TRUE(ComesToSee(worker, all.size()));
      EXPECT_EQ(worker->workers(), all);
      for (const auto& [callee, name] : all) {
        EXPECT_EQ(worker->Find(name), callee);
        EXPECT_EQ(worker->Remote(callee, "echo", {}).owner(), callee);
        EXPECT_EQ(Echo(worker, callee, name), name);
      }
      signals_.Set(all.at(id));
      for (const auto& [other, name] : all) signals_.Wait(name);
      worker->Shutdown();
    });
  }
}

TEST_P(Membership, AJobMayEndWhileOthersWaitToJoinIt) {
  for (int32_t id = 0; id < 4; ++id) {
    Spawn([&] {
      for (int life = 0; life < 3; ++life) TestWorker(id, config_)->Shutdown();
    });
  }
}

TEST_P(Membership, AllKnowANewcomerOnceItHasJoined) {
  constexpr int32_t kLast = 6;
  Spawn([&] {
    TestWorker worker(0, config_);
    signals_.Set("called 0");
    for (int32_t id = 1; id <= kLast; ++id) {
      signals_.Wait("joined " + std::to_string(id));
      EXPECT_EQ(Echo(worker, id, "welcome"), "welcome");
      signals_.Set("called " + std::to_string(id));
    }
    signals_.Wait("over");
  });
  Spawn([&] {
    signals_.Wait("called 0");
    for (int32_t id = 1; id <= kLast; ++id) {
      TestWorker worker(id, config_);
      signals_.Set("joined " + std::to_string(id));
      EXPECT_EQ(Echo(worker, 0, "hello"), "hello");
      signals_.Wait("called " + std::to_string(id));
    }
    signals_.Set("over");
  });
}

TEST_P(Membership, ANameOrIdInUseIsRefusedAndHarmsNobody) {
  Spawn([&] {
    TestWorker worker(3, config_);
    const Future pending = worker->Call(3, "hold", {});
    signals_.Set("started");
    signals_.Wait("joined");
    EXPECT_EQ(worker->workers(), (std::map<int32_t, std::string>{{3, "w3"}, {4, "w4"}}));
    worker.TakeHeld().at(0).second.Send(Message{"kept"});
    EXPECT_EQ(pending.Wait().bytes, "kept");
    signals_.Set("over");
  });
  Spawn([&] {
    signals_.Wait("started");
    EXPECT_TRUE(FailsWith([&] { Agent("w3", 4, config_, {}); }, PLAIT_ERROR_MISMATCH,
                          {"\"w3\" is in use by worker 3"}));
    EXPECT_TRUE(FailsWith([&] { Agent("w4", 3, config_, {}); }, PLAIT_ERROR_MISMATCH,
                          {"3 is in use by worker \"w3\""}));
    TestWorker worker(4, config_);
    EXPECT_EQ(Echo(worker, 3, "in"), "in");
    signals_.Set("joined");
    signals_.Wait("over");
  });
}

TEST_P(Membership, TheFirstWorkerComesBackWithoutItsValues) {
  const pid_t first = Fork([&] {
    const TestWorker worker(0, config_);
    // A child that outlives it must not stand for it.
    if (fork() == 0) _exit(static_cast<int>(signals_.Wait("over").size()));
    signals_.Set("started");
    pause();
  });
  Spawn([&] {
    signals_.Wait("started");
    TestWorker worker(1, config_);
    const Ref stale = worker->Remote(0, "echo", {"first life"});
    EXPECT_EQ(stale.Fetch().Wait().bytes, "first life");
    // The owner answers the creation last. If that failed, a fetch would give its error instead.
    EXPECT_TRUE(Eventually([&] { return stale.is_confirmed(); }));
    const Future pending = worker->Call(0, "hold", {});
    kill(first, SIGKILL);
    EXPECT_TRUE(FailsWith([&] { pending.Wait(); }, PLAIT_ERROR_PEER_LOST, {"\"w0\"", "died"}));
    for (const std::string life : {"second life", "third life"}) {
      signals_.Wait(life);
      EXPECT_EQ(worker->Remote(0, "echo", {life}).Fetch().Wait().bytes, life);
      EXPECT_EQ(stale.owner_name(), "w0");
      EXPECT_TRUE(FailsWith([&] { stale.Fetch().Wait(); }, PLAIT_ERROR_PEER_LOST,
                            {"\"w0\"", "died", "joined again"}));
      const Ref returned = worker->Call(0, "echo", {.refs = {stale}}).Wait().refs.at(0);
      EXPECT_TRUE(FailsWith([&] { returned.LocalValue(); }, PLAIT_ERROR_PEER_LOST, {"\"w0\""}));
      signals_.Set(life + " is over");
    }
    EXPECT_TRUE(ComesToSee(worker, 1));
    EXPECT_TRUE(FailsWith([&] { worker->Find("w0"); }, PLAIT_ERROR_NOT_FOUND, {"has shut down"}));
    EXPECT_TRUE(FailsWith([&] { Echo(worker, 0, ""); }, PLAIT_ERROR_PEER_LOST, {"has shut down"}));
  });
  Reap(first);
  EXPECT_EQ(Reap(Fork([&] {
              for (const std::string life : {"second life", "third life"}) {
                TestWorker worker(0, config_);
                EXPECT_EQ(worker->workers().size(), 2U);
                signals_.Set(life);
                signals_.Wait(life + " is over");
                worker->Shutdown();
              }
            })),
            0);
  ReapAll();
  EXPECT_EQ(Reap(Fork([&] { EXPECT_EQ(TestWorker(0, config_)->workers().size(), 1U); })), 0);
  signals_.Set("over");
}

TEST_P(Membership, AWorkerThatLeavesFinishesItsCallsThoughMoreKeepComing) {
  Spawn([&] {
    TestWorker worker(0, config_, {.threads = 4});
    signals_.Set("started");
    signals_.Wait("called");
    const Future own = worker->Call(1, "hold", {});
    std::jthread answering([&] {
      signals_.Wait("answer");
      worker.TakeHeld().at(0).second.Send(worker->Call(1, "relay", {{'\0', '\1'}}).Wait());
    });
    signals_.Set("leaving");
    worker->Shutdown();
    EXPECT_EQ(own.Wait().bytes, "late");
  });
  Spawn([&] {
    signals_.Wait("started");
    TestWorker worker(1, config_, {.threads = 4});
    const Future pending = worker->Call(0, "hold", {});
    Echo(worker, 0, "");
    const auto keep_calling = [&] {
      const auto call = [&] {
        for (;;) worker->Call(0, "relay", {{'\1'}}).Wait();
      };
      EXPECT_TRUE(FailsWith(call, PLAIT_ERROR_PEER_LOST, {"\"w0\"", "shut"}));
    };
    const std::array callers{std::jthread(keep_calling), std::jthread(keep_calling)};
    signals_.Set("called");
    signals_.Wait("leaving");
    EXPECT_TRUE(Eventually([&] { return worker.held() == 1; }));
    worker.TakeHeld().at(0).second.Send(Message{"late"});
    std::this_thread::sleep_for(100ms);  // Long enough for it to leave, if it did not wait.
    signals_.Set("answer");
    EXPECT_NO_THROW(pending.Wait());
  });
}

TEST_P(Membership, AWorkerThatIsLeavingRefusesAllButNestedCalls) {
  Spawn([&] {
    std::optional<TestWorker> worker;
    const auto linger = [&](const Message& /*given*/, const Reply& reply) {
      reply.Send(Message{});
      signals_.Set("lingering");
      signals_.Wait("refused");
      EXPECT_NO_THROW((*worker)->Call(1, "relay", {{'\0'}}).Wait());
      signals_.Set("called back");
    };
    worker.emplace(0, config_, Options{{{"linger", linger}}});
    signals_.Set("started");
    signals_.Wait("lingering");
    (*worker)->Shutdown();
  });
  Spawn([&] {
    signals_.Wait("started");
    TestWorker worker(1, config_);
    worker->Call(0, "linger", {}).Wait();
    EXPECT_TRUE(Eventually([&] {
      return static_cast<bool>(
          FailsWith([&] { Echo(worker, 0, ""); }, PLAIT_ERROR_PEER_LOST, {"did not run"}));
    }));
    signals_.Set("refused");
    signals_.Wait("called back");
  });
}

TEST_P(Membership, WhatALostWorkerHeldIsFreedAndWhatItPassedOnIsNot) {
  const pid_t holder = Fork([&] {
    signals_.Wait("started");
    TestWorker worker(1, config_);
    const Context context(*worker);
    const Ref kept = worker->Remote(0, "echo", {"kept"});
    const Ref passed = worker->Remote(0, "echo", {"passed"});
    kept.Fetch().Wait();
    signals_.Set("made");
    signals_.Wait("joined");
    worker->Call(2, "hold", {.refs = {passed}}).Wait();
  });
  Spawn([&] {
    TestWorker worker(0, config_);
    signals_.Set("started");
    signals_.Wait("killed");
    EXPECT_TRUE(Eventually([&] { return worker->counts().values == 1; }));
    signals_.Set("freed");
    EXPECT_TRUE(ComesToHoldNothing(worker));
    signals_.Set("over");
  });
  Spawn([&] {
    signals_.Wait("made");
    TestWorker worker(2, config_);
    signals_.Set("joined");
    ASSERT_TRUE(Eventually([&] { return worker.held() == 1; }));
    kill(holder, SIGKILL);
    signals_.Set("killed");
    signals_.Wait("freed");
    EXPECT_EQ(worker.TakeHeld().at(0).first.refs.at(0).Fetch().Wait().bytes, "passed");
    EXPECT_TRUE(ComesToHoldNothing(worker));
    signals_.Wait("over");
  });
  Reap(holder);
}

TEST_F(StoppedWorker, HoldsUpAChangeButNoCallAndIsLeftOut) {
  const GroupConfig hasty{.timeout = 3s, .rendezvous = config_.rendezvous};
  Spawn([&] {
    TestWorker worker(0, hasty);
    signals_.Set("0");
    signals_.AwaitStopped();
    while (!worker->workers().contains(3)) ASSERT_EQ(Echo(worker, 1, "on"), "on");
    EXPECT_FALSE(worker->workers().contains(2));
    signals_.Set("left out");
    signals_.Wait("over");
  });
  Spawn([&] {
    signals_.Wait("0");
    const TestWorker worker(1, hasty);
    signals_.Set("1");
    signals_.Wait("over");
  });
  Spawn([&] {
    signals_.Wait("1");
    TestWorker worker(2, hasty);
    signals_.Stop();
    EXPECT_TRUE(Eventually([&] { return worker->has_stopped(); }));
    EXPECT_TRUE(FailsWith([&] { Echo(worker, 2, ""); }, PLAIT_ERROR_NOT_MEMBER,
                          {"no longer in the job", "went on without"}));
    signals_.Set("over");
  });
  Spawn([&] {
    const pid_t stopped = signals_.AwaitStopped();
    const TestWorker worker(3, config_);
    signals_.Wait("left out");
    kill(stopped, SIGCONT);
    signals_.Wait("over");
  });
}

TEST(Entrance, RefusesBadInput) {
  const auto refuses = [](const std::string& name, int32_t id, const GroupConfig& config,
                          const std::string& why) {
    return FailsWith([&] { Agent(name, id, config, {}); }, PLAIT_ERROR_INVALID, {why});
  };
  const GroupConfig good{.rendezvous = "file://" + FreshPath()};
  EXPECT_TRUE(refuses("", 0, good, "1 to 127 bytes"));
  EXPECT_TRUE(refuses(std::string(128, 'a'), 0, good, "1 to 127 bytes"));
  EXPECT_TRUE(refuses("a", -1, good, "is -1"));
  EXPECT_TRUE(
      refuses("a", 0, {.rendezvous = good.rendezvous, .size = 2}, "no store, rank or size"));
  for (const char* url : {"", "env://", "file://", "tcp://", "tcp://127.0.0.1", "tcp://127.0.0.1:0",
                          "tcp://127.0.0.1:70000", "tcp://127.0.0.1:80x"}) {
    EXPECT_TRUE(refuses("a", 0, {.rendezvous = url}, "use tcp://HOST:PORT")) << url;
  }
  EXPECT_TRUE(FailsWith([&] { Agent("a", 0, {.rendezvous = good.rendezvous + "/no/file"}, {}); },
                        PLAIT_ERROR_SYSTEM, {"/no/file", "No such file"}));
}

}  // namespace
}  // namespace plait::rpc
