// What the conformance suite's sections on RPC leave out, since no backend affects it.
#include <malloc.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <latch>
#include <random>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"
#include "testing/rpc/test_worker.h"

namespace plait::rpc {
namespace {

using namespace plait::testing;
using namespace std::chrono_literals;

// `beside` is for the ranks to wait for each other.
void OnWorkers(int size, const Options& options,
               const std::function<void(TestWorker&, const Group& beside)>& body) {
  EXPECT_TRUE(RunRanks(size, [&](const GroupConfig& config) {
    const Group beside = Group::Create(config);
    TestWorker worker(beside.Split(0, 0), options);
    body(worker, beside);
    worker->Shutdown();
  }));
}

void Freeze(pid_t process) {
  kill(process, SIGSTOP);
  for (const auto& thread :
       std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/task")) {
    EXPECT_TRUE(Eventually([&] {
      std::string status;
      return !std::getline(std::ifstream(thread.path() / "stat"), status) ||
             status.find(") T ") != std::string::npos;
    }));
  }
}

TEST(Agent, RefusesBadNamesOnEveryWorker) {
  EXPECT_TRUE(RunRanks(3, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const auto start = [&](const std::string& name) { Agent(name, world.Split(0, 0), {}); };
    EXPECT_TRUE(FailsWith([&] { start(config.rank == 1 ? "b" : "a"); }, PLAIT_ERROR_MISMATCH,
                          {"rank 0 and rank 2", "\"a\""}));
    EXPECT_TRUE(FailsWith([&] { start(std::string(126 + config.rank, 'a')); }, PLAIT_ERROR_INVALID,
                          {"rank 2 needs a name"}));
  }));
}

TEST(Agent, SuspensionCountsTowardNoTimeout) {
  const pid_t job = Fork([] {
    TestWorker worker(Group::Create({.rendezvous = "file://" + FreshPath(), .rank = 0, .size = 1}));
    const Future call = worker->Call(0, "hold", {}, 1s);
    EXPECT_TRUE(Eventually([&] { return worker.held() == 1; }));
    raise(SIGSTOP);
    EXPECT_FALSE(call.done());
    worker.TakeHeld().at(0).second.Send(Message{"in time"});
    EXPECT_EQ(call.Wait().bytes, "in time");
  });
  ASSERT_EQ(waitpid(job, nullptr, WUNTRACED), job);
  std::this_thread::sleep_for(1200ms);
  kill(job, SIGCONT);
  EXPECT_EQ(Reap(job), 0);
}

TEST(Agent, RefusesBadCallsAndGoesOn) {
  OnWorkers(1, {}, [](TestWorker& worker, const Group& /*beside*/) {
    EXPECT_TRUE(FailsWith([&] { worker->Find("w1"); }, PLAIT_ERROR_NOT_FOUND, {"\"w1\" among w0"}));
    EXPECT_TRUE(FailsWith([&] { worker->Call(1, "echo", {}); }, PLAIT_ERROR_NOT_FOUND));
    EXPECT_TRUE(FailsWith([&] { worker->Call(0, "echo", {}, -1ms); }, PLAIT_ERROR_INVALID));
    const Tensor vast{std::make_shared<char>(), uint64_t{1} << 41};
    EXPECT_TRUE(FailsWith([&] { worker->Call(0, "echo", {"", {vast}}).Wait(); }, PLAIT_ERROR_LIMIT,
                          {"the limit is"}));
    EXPECT_TRUE(FailsWith([&] { worker->Remote(0, "fail", {}).LocalValue(); }, PLAIT_ERROR_SYSTEM,
                          {"on purpose"}));
    const Future dropped = worker->Call(0, "hold", {});
    EXPECT_TRUE(Eventually([&] { return !worker.TakeHeld().empty(); }));
    EXPECT_TRUE(FailsWith([&] { dropped.Wait(); }, PLAIT_ERROR_SYSTEM, {"without answering"}));
    EXPECT_TRUE(ComesToHoldNothing(worker));
  });
}

TEST(Agent, OutlivesWhateverAContinuationThrows) {
  OnWorkers(1, {}, [](TestWorker& worker, const Group& /*beside*/) {
    std::latch ran(1);
    worker->Call(0, "echo", {}).Then([&](const Future& /*done*/) {
      ran.count_down();
      throw 7;
    });
    ran.wait();
    EXPECT_EQ(worker->Call(0, "echo", {"still here"}).Wait().bytes, "still here");
  });
}

TEST(Agent, ACallWaitsForRoom) {
  OnWorkers(2, {.max_pending = 3}, [](TestWorker& worker, const Group& beside) {
    if (worker->self() == 0) {
      for (int i = 0; i < 3; ++i) worker->Call(1, "hold", {});
      EXPECT_TRUE(FailsWith([&] { worker->Call(1, "hold", {}, 30ms).Wait(); }, PLAIT_ERROR_TIMEOUT,
                            {"was not sent"}));
      beside.Barrier();
      EXPECT_EQ(worker->Call(1, "echo", {"room"}).Wait().bytes, "room");
    } else {
      beside.Barrier();
      EXPECT_TRUE(Eventually([&] { return worker.held() == 3; }));
      worker.TakeHeld();
    }
  });
}

TEST(Agent, ItsOwnMessagesDoNotWaitForItsOnlyThread) {
  static std::latch unblocked(1);
  const auto block = [](const Message& /*given*/, const Reply& reply) {
    unblocked.wait();
    reply.Send(Message{});
  };
  OnWorkers(2, {{{"block", block}}, 1}, [](TestWorker& worker, const Group& beside) {
    if (worker->self() == 0) {
      const Context context(*worker);
      const Scalar x = Number(3);
      const Ref square = worker->Remote(1, "relay", {"", {Pack(x)}});
      square.Fetch().Wait();
      worker->Call(1, "block", {});
      const Future queued = worker->Call(1, "echo", {});
      Context::Backward(*worker, context.id(), {square.Fetch().Wait().tensors[0].variable});
      EXPECT_EQ(ScalarOf(Context::GradientsOf(*worker, context.id()).at(x.get()).gradient)->value,
                6);
      EXPECT_FALSE(queued.done());
    }
    beside.Barrier();
    unblocked.count_down();
  });
}

TEST(Agent, ASmallCallOvertakesALargeOne) {
  OnWorkers(2, {.threads = 1}, [](TestWorker& worker, const Group& beside) {
    constexpr uint64_t kBytes = 128 << 20;
    if (worker->self() == 0) {
      const Tensor large{{std::calloc(kBytes, 1), std::free}, kBytes};
      pid_t peer = 0;
      beside.Run(Recv(&peer, 1, 1));
      // So that both are on their way before it reads either.
      Freeze(peer);
      worker->Call(1, "hold", {"large", {large}});
      worker->Call(1, "hold", {"small"});
      kill(peer, SIGCONT);
    } else {
      const pid_t own = getpid();
      beside.Run(Send(&own, 1, 0));
      EXPECT_TRUE(Eventually([&] { return worker.held() == 2; }));
      EXPECT_EQ(worker.TakeHeld()[0].first.bytes, "small");
    }
  });
}

TEST(References, ALateCreationGetsPastThoseThatWaitForIt) {
  const auto read = [](const Message& given, const Reply& reply) {
    reply.Send(Message{given.refs[0].LocalValue(20s)->Encode().bytes});
  };
  OnWorkers(2, {{{"read", read}}, 1}, [](TestWorker& worker, const Group& /*beside*/) {
    if (worker->self() != 0) return;
    constexpr uint64_t kBytes = 128 << 20;
    const Ref ref =
        worker->Remote(1, "echo", {"made", {{{std::calloc(kBytes, 1), std::free}, kBytes}}});
    std::vector<Future> reads;
    for (int i = 0; i < 70; ++i) reads.push_back(worker->Call(1, "read", {.refs = {ref}}));
    for (const Future& each : reads) EXPECT_EQ(each.Wait().bytes, "made");
  });
}

TEST(Agent, StoppingFailsOnlyTheCallsToIt) {
  OnWorkers(3, {}, [](TestWorker& worker, const Group& beside) {
    const Future pending = worker->Call(0, "hold", {});
    if (worker->self() == 0) {
      EXPECT_TRUE(Eventually([&] { return worker.held() == 3; }));
      worker->Stop();
    } else {
      EXPECT_TRUE(
          FailsWith([&] { pending.Wait(); }, PLAIT_ERROR_ABORTED, {"\"w0\"", "has stopped"}));
      EXPECT_EQ(worker->Call(3 - worker->self(), "echo", {"on"}).Wait().bytes, "on");
    }
    beside.Barrier();
  });
}

TEST(Agent, AShutdownThatTimesOutNamesWhoIsMissing) {
  OnWorkers(2, {}, [](TestWorker& worker, const Group& beside) {
    if (worker->self() == 0) {
      EXPECT_TRUE(FailsWith([&] { worker->Shutdown(30ms); }, PLAIT_ERROR_TIMEOUT,
                            {"\"w1\" had not finished"}));
    }
    beside.Barrier();
  });
}

TEST(References, SurviveRandomPassingAndThenGo) {
  OnWorkers(4, {.threads = 2}, [](TestWorker& worker, const Group& beside) {
    std::mt19937 random(worker->self());
    const auto anyone = [&] { return static_cast<int32_t>(random() % 4); };
    // Padding of any size reorders the messages.
    const auto padding = [&] { return std::string(random() % 3 == 0 ? 300'000 : 0, ' '); };
    std::vector<Ref> own;
    for (int turn = 0; turn < 300; ++turn) {
      for (auto& [given, reply] : worker.TakeHeld()) {
        own.push_back(given.refs.at(0));
        reply.Send(Message{});
      }
      if (own.empty() || random() % 4 == 0) {
        own.push_back(worker->Remote(anyone(), "echo", {"value" + padding()}));
      }
      std::swap(own[random() % own.size()], own.back());
      if (random() % 4 == 0) EXPECT_TRUE(own.back().Fetch(20s).Wait().bytes.starts_with("value"));
      if (random() % 2 == 0) worker->Call(anyone(), "hold", {padding(), {}, {own.back()}});
      if (random() % 4 != 0) own.pop_back();
    }
    own.clear();
    Request all_sent = beside.Post(Op(PLAIT_BARRIER));
    EXPECT_TRUE(Eventually(
        [&] { return worker.TakeHeld(), worker->counts().calls == 0 && all_sent.Test(); }));
    Request all_answered = beside.Post(Op(PLAIT_BARRIER));
    EXPECT_TRUE(Eventually([&] { return worker.TakeHeld(), all_answered.Test().has_value(); }));
    EXPECT_TRUE(ComesToHoldNothing(worker));
  });
}

// Worker 2 is stopped while the reference is sent to it, and while its sender goes.
TEST(References, OutliveASenderThatIsLostInTransit) {
  EXPECT_TRUE(RunRanks(3, [](const GroupConfig& config) {
    const Group beside = Group::Create(config);
    TestWorker worker(beside.Split(0, 0));
    pid_t receiver = getpid();
    beside.Run(Broadcast(&receiver, 1, 2));
    if (config.rank == 2) worker->Call(0, "hold", {"ready"});
    if (config.rank == 0) {
      const Ref ref = worker->Remote(1, "echo", {"made"});
      ref.Fetch().Wait();
      EXPECT_TRUE(Eventually([&] { return worker.held() == 2; }));
      Freeze(receiver);
      worker->Call(2, "hold", {.refs = {ref}});
      _exit(0);
    }
    if (config.rank == 1) {
      EXPECT_TRUE(FailsWith([&] { worker->Call(0, "hold", {}).Wait(); }, PLAIT_ERROR_PEER_LOST));
      kill(receiver, SIGCONT);
    } else {
      EXPECT_TRUE(Eventually([&] { return worker.held() == 1; }));
      EXPECT_EQ(worker.TakeHeld()[0].first.refs[0].Fetch(20s).Wait().bytes, "made");
    }
    EXPECT_TRUE(ComesToHoldNothing(worker));
    worker->Shutdown();
  }));
}

TEST(Autograd, TwentyDiamondsSendEachGradientOnce) {
  OnWorkers(3, {}, [](TestWorker& worker, const Group& /*beside*/) {
    if (worker->self() != 0) return;
    const Context context(*worker);
    const Scalar x = Number(1);
    Scalar y = x;
    for (int diamond = 0; diamond < 20; ++diamond) {
      const auto through = [&](int peer) {
        return Unpack(worker->Call(peer, "echo", {"", {Pack(y)}}).Wait().tensors[0]);
      };
      y = Times(through(1), through(2));
    }
    Context::Backward(*worker, context.id(), {y});
    EXPECT_EQ(ScalarOf(Context::GradientsOf(*worker, context.id()).at(x.get()).gradient)->value,
              1 << 20);
    EXPECT_EQ(worker.engine->exported, 40);
    EXPECT_TRUE(FailsWith([&] { Context::Backward(*worker, context.id(), {y}); },
                          PLAIT_ERROR_INVALID, {"retain_graph"}));
  });
}

// Passes `scalar` on along `route`, and returns what the last worker gives back: a power of it.
Scalar Relayed(TestWorker& worker, const Scalar& scalar, int32_t first, const std::string& route) {
  return Unpack(worker->Call(first, "relay", {route, {Pack(scalar)}}).Wait().tensors[0]);
}

TEST(Autograd, AFailureEndsThePassOnEveryWorkerAndSpoilsNoOther) {
  OnWorkers(3, {}, [](TestWorker& worker, const Group& /*beside*/) {
    const Context context(*worker);
    const Scalar x = Number(1);
    const Scalar middle = Relayed(worker, x, 1, {2});
    const Scalar loss = Relayed(worker, middle, 2, {1});
    // By now both other workers have started, and wait for more gradients.
    middle->in_backward = [] { throw std::runtime_error("on purpose"); };
    EXPECT_TRUE(FailsWith([&] { Context::Backward(*worker, context.id(), {loss}, true); },
                          PLAIT_ERROR_SYSTEM, {"on purpose"}));
    middle->in_backward = nullptr;
    Context::Backward(*worker, context.id(), {loss});
    EXPECT_EQ(ScalarOf(Context::GradientsOf(*worker, context.id()).at(x.get()).gradient)->value,
              16);
  });
}

// Worker 1 has started, and waits for a gradient that must come through `victim`. A worker that
// went on waiting would never shut down.
void LoseAWorkerDuringAPass(int victim) {
  const Function die = [](const Message& /*given*/, const Reply& /*reply*/) { _exit(0); };
  EXPECT_TRUE(RunRanks(4, [&](const GroupConfig& config) {
    TestWorker worker(Group::Create(config), {{{"die", die}}});
    if (config.rank == 0) {
      const Context context(*worker);
      const Scalar middle = Relayed(worker, Number(1), 1, {2, 3});
      const Scalar loss = Relayed(worker, middle, 1, "");
      middle->in_backward = [&] {
        EXPECT_TRUE(
            FailsWith([&] { worker->Call(victim, "die", {}).Wait(); }, PLAIT_ERROR_PEER_LOST));
      };
      EXPECT_TRUE(FailsWith([&] { Context::Backward(*worker, context.id(), {loss}); },
                            PLAIT_ERROR_PEER_LOST, {"\"w2\""}));
    }
    worker->Shutdown();
  }));
}

TEST(Autograd, APassEndsIfItsRootDies) { LoseAWorkerDuringAPass(0); }
TEST(Autograd, APassEndsIfAWorkerInTheMiddleDies) { LoseAWorkerDuringAPass(2); }

TEST(Autograd, MorePassesAtOnceThanADepthHasThreads) {
  constexpr int kPasses = 80;
  OnWorkers(2, {}, [](TestWorker& worker, const Group& /*beside*/) {
    if (worker->self() != 0) return;
    std::latch all_started(kPasses);
    std::vector<std::jthread> threads;
    for (int i = 0; i < kPasses; ++i) {
      threads.emplace_back([&] {
        const Context context(*worker);
        const Scalar x = Number(1);
        const Scalar middle = Relayed(worker, x, 1, "");
        // Meanwhile, each pass has a thread waiting on the other worker.
        middle->in_backward = [&] { all_started.arrive_and_wait(); };
        Context::Backward(*worker, context.id(), {Relayed(worker, middle, 1, "")});
        EXPECT_EQ(Context::GradientsOf(*worker, context.id()).size(), 1);
      });
    }
  });
}

TEST(Agent, OnlyTensorsThatAskForItShareMemoryOnArrival) {
  OnWorkers(1, {}, [](TestWorker& worker, const Group& /*beside*/) {
    for (const uint64_t bytes : {8, 1 << 20}) {
      const Tensor apart{{std::calloc(bytes, 1), std::free}, bytes};
      const Tensor shared{.data = apart.data, .bytes = bytes, .shares_data = true};
      const Future echo = worker->Call(0, "echo", {.tensors = {shared, apart, shared, apart}});
      const std::vector<Tensor>& back = echo.Wait().tensors;
      EXPECT_EQ(back[0].data, back[2].data);
      EXPECT_EQ(back[2].bytes, bytes);
      EXPECT_NE(back[0].data, back[1].data);
      EXPECT_NE(back[1].data, back[3].data);
    }
  });
}

TEST(Agent, LongUseLeavesItsMemoryAsItWas) {
  OnWorkers(2, {}, [](TestWorker& worker, const Group& beside) {
    const auto heap_after = [&](int contexts) {
      for (int i = 0; i < contexts; ++i) {
        // So that no single wait lasts as long as the whole run.
        if (i % 500 == 0) beside.Barrier();
        if (worker->self() != 0) continue;
        const Context context(*worker);
        const Future square = worker->Remote(1, "relay", {"", {Pack(Number(2))}}).Fetch();
        Context::Backward(*worker, context.id(), {square.Wait().tensors[0].variable});
      }
      beside.Barrier();
      EXPECT_TRUE(ComesToHoldNothing(worker));
      const size_t bytes = mallinfo2().uordblks;
      beside.Barrier();
      return bytes;
    };
    const size_t before = heap_after(200);
    // The slack is for further threads, and what they cache.
    EXPECT_LT(heap_after(testing::kSanitized ? 1000 : 10'000), before + 300'000);
  });
}

}  // namespace
}  // namespace plait::rpc
