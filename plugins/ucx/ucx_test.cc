// UCX's own hazards, beyond what the conformance suite tries.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>

#include "testing/harness/engines.h"
#include "testing/harness/matching.h"

namespace {
std::atomic<int> attachments_until_death = 0;
std::atomic<bool> threads_are_refused = false;
}  // namespace

// As at `ulimit -u`, which does not bind root.
extern "C" [[gnu::visibility("default")]] int pthread_create(pthread_t* thread,
                                                             const pthread_attr_t* attributes,
                                                             void* (*body)(void*),
                                                             void* argument) noexcept {
  if (threads_are_refused) return EAGAIN;
  return reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"))(
      thread, attributes, body, argument);
}

// UCX attaches a peer's buffers while it holds a place in that peer's queue.
extern "C" [[gnu::visibility("default")]] void* shmat(int id, const void* address,
                                                      int flags) noexcept {
  if (--attachments_until_death == 0) _exit(0);
  return reinterpret_cast<decltype(&shmat)>(dlsym(RTLD_NEXT, "shmat"))(id, address, flags);
}

namespace plait::testing {
namespace {

using namespace std::chrono_literals;
using conformance::Message;
using conformance::PassesAround;

constexpr uint64_t kMiB = 1 << 20;

void ExchangeWith(const Group& world, int peer, uint64_t bytes) {
  const Message out = Message::To(world.rank(), peer, bytes);
  const Message in = Message::From(world.rank(), peer, bytes);
  for (Request& request :
       world.PostBatch(std::array{out.op().Timeout(20s), in.op().Timeout(20s)})) {
    request.Wait();
  }
  EXPECT_TRUE(in.Verify());
}

void RepeatUntilTimeout(const Group& world, const Op& op) {
  plait_status status = PLAIT_OK;
  while (status == PLAIT_OK) status = plait_group_run(world.get(), &op, nullptr);
  EXPECT_EQ(status, PLAIT_ERROR_TIMEOUT) << plait_error_message();
}

// The parameter is UCX_TLS.
class Ucx : public ::testing::TestWithParam<std::string> {
 protected:
  static auto RunUcx(int size, const std::function<void(const Group&)>& body) {
    return RunRanks(size, [&](GroupConfig config) {
      if (!GetParam().empty()) setenv("UCX_TLS", GetParam().c_str(), 1);
      config.backend = "ucx";
      body(Group::Create(config));
    });
  }
};

// Asked to report failed peers, UCX falls back to TCP without a word.
TEST_P(Ucx, UsesSharedMemoryUnlessToldNotTo) {
  EXPECT_TRUE(RunUcx(2, [](const Group& world) {
    EXPECT_TRUE(PassesAround(world, kMiB));
    const std::string maps = ReadFile("/proc/self/maps");
    EXPECT_EQ(maps.find("/SYSV") != std::string::npos, GetParam() != "tcp");
    EXPECT_EQ(maps.find("libuct_cma"), std::string::npos);
    world.Barrier();
  }));
}

// UCX leaves out the length of a message that was there before its receive.
TEST_P(Ucx, UnexpectedMessagesReportTheirLength) {
  EXPECT_TRUE(RunUcx(2, [](const Group& world) {
    for (const uint64_t room : {100, 7, 3}) {
      const Message message = world.rank() == 0 ? Message::To(0, 1, 7) : Message::From(1, 0, room);
      const Op op = message.op(1);
      if (world.rank() == 0) world.Run(op);
      EXPECT_TRUE(PassesAround(world, 1));
      if (world.rank() == 0) continue;
      plait_result result{sizeof(result)};
      EXPECT_EQ(plait_group_run(world.get(), &op, &result),
                room < 7 ? PLAIT_ERROR_TRUNCATED : PLAIT_OK);
      EXPECT_EQ(result.bytes, 7);
    }
  }));
}

// Around the sizes at which a message no longer fits in a packet.
TEST_P(Ucx, StoppedSenderCannotKeepOrWriteAReceiversBuffer) {
  for (const uint64_t bytes : {8255, 32768, 32769, 65536, 200000}) {
    const Signals signals;
    EXPECT_TRUE(RunUcx(2, [&](const Group& world) {
      EXPECT_TRUE(PassesAround(world, 1));
      const Message message =
          world.rank() == 0 ? Message::To(0, 1, bytes) : Message::From(1, 0, bytes);
      if (world.rank() == 0) {
        signals.Wait("ready");
        // More than any queue holds, so that it stops between the fragments of one.
        std::vector<Request> sends = world.PostBatch(std::vector(1000, message.op().Timeout(2s)));
        signals.Stop();
        plait_request_wait_for(sends.back().get(), 100, nullptr);
        world.Abort("");
        for (Request& send : sends) plait_request_wait(send.get(), nullptr);
        return signals.Set("resumed");
      }
      signals.Set("ready");
      const pid_t sender = signals.AwaitStopped();
      RepeatUntilTimeout(world, message.op().Timeout(100ms));
      std::fill_n(message.buffer().data(), bytes, std::byte{7});
      kill(sender, SIGCONT);
      signals.Wait("resumed");
      EXPECT_EQ(std::count(message.buffer().at(0), message.buffer().at(bytes), std::byte{7}),
                bytes);
    }));
  }
}

// The peer has read every offer, so that there is room in its queue when it is cut off.
TEST_P(Ucx, AbortWithManyUnansweredSends) {
  const Signals signals;
  EXPECT_TRUE(RunUcx(2, [&](const Group& world) {
    EXPECT_TRUE(PassesAround(world, 1));
    int word = 0;
    if (world.rank() == 1) {
      world.Run(Recv(&word, 1, 0, 1));
      signals.Set("heard");
      signals.Wait("aborted");
      return;
    }
    const Message message = Message::To(0, 1, kMiB);
    std::vector<Request> sends = world.PostBatch(std::vector(1000, message.op()));
    world.Run(Send(&word, 1, 1, 1));
    signals.Wait("heard");
    world.Abort("");
    for (Request& send : sends) {
      EXPECT_EQ(plait_request_wait(send.get(), nullptr), PLAIT_ERROR_ABORTED);
    }
    signals.Set("aborted");
  }));
}

// A sender that dies inside a queue in shared memory blocks it for every other sender. Here it
// faults while UCX copies its message there.
TEST_P(Ucx, DeathInsideAQueueBlocksNoOtherSender) {
  EXPECT_TRUE(RunUcx(3, [](const Group& world) {
    EXPECT_TRUE(PassesAround(world, 1));
    world.Barrier();
    int word = 0;
    if (world.rank() == 2) {
      world.Run(Recv(&word, 1, 0));
      signal(SIGSEGV, [](int) { _exit(0); });
      const void* unreadable = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      world.Run(Send(static_cast<const char*>(unreadable), 1000, 0));
      FAIL() << "it did not fault";
    }
    if (world.rank() == 0) world.Run(Send(&word, 1, 2));
    EXPECT_TRUE(FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_PEER_LOST, {"rank 2 died"}));
    ExchangeWith(world, 1 - world.rank(), kMiB);
  }));
}

// Rank 0 times out on rank 1 with data unsent. By its next poll there is room for that data, and
// rank 1 has timed out too. Had both cut the connection, UCX would use it after freeing it.
TEST_P(Ucx, SurvivorOutlivesAConnectionCutAtBothEnds) {
  const std::array<Signals, 2> signals;
  EXPECT_TRUE(RunUcx(3, [&](const Group& world) {
    const auto exchange_with = [&](int peer) { ExchangeWith(world, peer, 8 * kMiB); };
    if (world.rank() == 0) {
      exchange_with(1);
      signals[1].AwaitStopped();
      const Message eager = Message::To(0, 1, 60000);
      RepeatUntilTimeout(world, eager.op().Timeout(200ms));
      exchange_with(2);
      signals[0].Stop();
      exchange_with(2);
      signals[0].Set("survived");
    } else if (world.rank() == 1) {
      exchange_with(0);
      const Message unanswered = Message::To(1, 0, kMiB);
      const Request send = world.Post(unanswered.op());
      signals[1].Stop();
      EXPECT_NE(plait_request_wait(send.get(), nullptr), PLAIT_OK);
      exchange_with(2);
      signals[0].Wait("survived");
    } else {
      exchange_with(0);
      const pid_t survivor = signals[0].AwaitStopped();
      kill(signals[1].AwaitStopped(), SIGCONT);
      exchange_with(1);
      kill(survivor, SIGCONT);
      exchange_with(0);
    }
  }));
}

// The receiver makes progress all the while, as it waits for another tag.
TEST_P(Ucx, FastSenderWaitsForASlowReceiver) {
  EXPECT_TRUE(RunUcx(2, [](const Group& world) {
    constexpr int kMessages = 20000;
    std::array<int, 256> data{};
    int sent = 0;
    if (world.rank() == 1) {
      world.Run(Recv(&sent, 1, 0, 1));
      EXPECT_GT(sent, 0);
      EXPECT_LE(sent * sizeof(data), 2 * kMiB);
      for (int i = 0; i < kMessages; ++i) {
        world.Run(Recv(data.data(), data.size(), 0));
        ASSERT_EQ(data[0], i);
      }
      return;
    }
    bool told = false;
    for (; sent < kMessages; ++sent) {
      data[0] = sent;
      Request send = world.Post(Send(data.data(), data.size(), 1));
      if (!told && (sent == kMessages - 1 ||
                    (sent > 0 && plait_request_wait_for(send.get(), 200, nullptr) != PLAIT_OK))) {
        told = true;
        world.Run(Send(&sent, 1, 1, 1));
      }
      send.Wait();
    }
  }));
}

// So many are past a sender's credit, so that they take both protocols.
// The root is done before the other rank calls. That rank has then read the first two messages
// whole, and the last, which is longer than the sockets' buffers, in part.
TEST(UcxMatching, CoresLongMessagesMayComeBeforeTheirReceives) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    setenv("UCX_TLS", "tcp", 1);
    config.backend = "ucx";
    config.options = "check=off,piece_bytes=16M,latency_us=1,bandwidth=1G";
    const Group world = Group::Create(config);
    int done = 0;
    if (world.rank() == 1) world.Run(Recv(&done, 1, 0));
    for (const uint64_t bytes : {uint64_t{70'000}, kMiB + 1, 12 * kMiB}) {
      EXPECT_TRUE(conformance::Works(world, {PLAIT_BROADCAST, bytes, PLAIT_BYTE}));
    }
    if (world.rank() == 0) world.Run(Send(&done, 1, 1));
    // More than a sender has credit for.
    EXPECT_TRUE(conformance::Works(world, {PLAIT_BROADCAST, 17 * kMiB, PLAIT_BYTE}));
  }));
}

TEST(UcxMatching, ManyInReverseOrderMatch) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    config.backend = "ucx";
    const Group world = Group::Create(config);
    ForEachWayToMatch(world, [&](int source, bool sends_first) {
      MatchInReverse(world, 32'000, source, sends_first);
    });
  }));
}

INSTANTIATE_TEST_SUITE_P(Transports, Ucx, ::testing::Values("", "self,sm", "tcp"));

// Rank 2 dies at each step of its first message to rank 0, before rank 1 has talked to that rank.
TEST(UcxWorkers, DeathDuringFirstContactBlocksNobodyElses) {
  for (int step = 1; step <= 4; ++step) {
    SCOPED_TRACE(step);
    const Signals signals;
    EXPECT_TRUE(RunRanks(3, [&](GroupConfig config) {
      config.backend = "ucx";
      const Group world = Group::Create(config);
      std::array<char, 1000> data{};
      if (world.rank() == 2) {
        signals.Wait("0");
        signals.Wait("1");
        attachments_until_death = step;
        signals.Set("counting");
        world.Run(Send(data.data(), data.size(), 0));
        FAIL() << "it did not die";
      }
      signals.Set(std::to_string(world.rank()));
      // Rank 2 answers any contact at once, so an earlier one would upset its count.
      signals.Wait(world.rank() == 0 ? "counting" : "dead");
      EXPECT_TRUE(FailsWith([&] { world.Run(Recv(data.data(), data.size(), 2)); },
                            PLAIT_ERROR_PEER_LOST, {"rank 2 died"}));
      if (world.rank() == 0) signals.Set("dead");
      ExchangeWith(world, 1 - world.rank(), 8);
    }));
  }
}

// More first messages than the kernel queues for one socket, to a rank that is not listening.
TEST(UcxWorkers, ManyRanksMayMakeFirstContactAtOnce) {
  constexpr int kRanks = 14;
  const Signals signals;
  EXPECT_TRUE(RunRanks(kRanks, [&](GroupConfig config) {
    config.backend = "ucx";
    const Group world = Group::Create(config);
    int word = world.rank();
    if (world.rank() == 0) {
      signals.Stop();
      for (int sender = 1; sender < kRanks; ++sender) {
        const int source = world.Run(Recv(&word, 1, PLAIT_ANY_SOURCE).Timeout(20s)).source;
        EXPECT_EQ(source, word);
      }
    } else {
      const pid_t listener = signals.AwaitStopped();
      Request sent = world.Post(Send(&word, 1, 0).Timeout(20s));
      signals.Set(std::to_string(world.rank()));
      if (world.rank() == 1) {
        for (int other = 2; other < kRanks; ++other) signals.Wait(std::to_string(other));
        kill(listener, SIGCONT);
      }
      sent.Wait();
    }
    world.Barrier();
  }));
}

TEST(UcxWorkers, UsersThresholdDoesNotBreakIntroductions) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    setenv("UCX_RNDV_THRESH", "0", 1);
    config.backend = "ucx";
    EXPECT_TRUE(PassesAround(Group::Create(config), 100));
  }));
}

TEST(UcxWorkers, PacketsSurviveBeingSplit) {
  EXPECT_TRUE(RunRanks(3, [](GroupConfig config) {
    setenv("UCX_TLS", "tcp", 1);
    setenv("UCX_TCP_TX_SEG_SIZE", "1K", 1);
    config.backend = "ucx";
    const Group world = Group::Create(config);
    for (const uint64_t bytes : {uint64_t{900}, uint64_t{5000}, 4 * kMiB}) {
      EXPECT_TRUE(PassesAround(world, bytes));
    }
    EXPECT_TRUE(conformance::Works(world, {.kind = PLAIT_ALLTOALL, .count = 100000}));
  }));
}

// UCX starts its thread with its first worker.
TEST(UcxWorkers, RunningOutOfThreadsIsAnError) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    config.backend = "ucx";
    const Group world = Group::Create(config);
    threads_are_refused = true;
    EXPECT_TRUE(FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_LIMIT, {"ulimit -u"}));
  }));
}

// The peer has no task, so this also takes progress while it is idle.
TEST(UcxWorkers, SenderHearsThatAnIdlePeerCannotMakeOne) {
  const Signals signals;
  EXPECT_TRUE(RunRanks(2, [&](GroupConfig config) {
    config.backend = "ucx";
    const Group world = Group::Create(config);
    if (world.rank() == 0) {
      signals.Wait("cramped");
      EXPECT_TRUE(FailsWith([&] { world.Run(Message::To(0, 1, 8).op().Timeout(20s)); },
                            PLAIT_ERROR_PEER_LOST, {"rank 1", "could not make a UCX worker"}));
      return signals.Set("told");
    }
    // UCX reads this for each worker, and refuses it.
    setenv("UCX_SYSV_FIFO_RELEASE_FACTOR", "2", 1);
    signals.Set("cramped");
    signals.Wait("told");
  }));
}

TEST(UcxLoading, LeavesTheProcessAsItWas) {
  const auto code_of_mmap = [] {
    return std::string(static_cast<const char*>(dlsym(RTLD_DEFAULT, "mmap")), 16);
  };
  const std::string output = FreshPath();
  const pid_t child = Fork([&] {
    ASSERT_NE(std::freopen(output.c_str(), "w", stdout), nullptr);
    setenv("UCX_HANDLE_ERRORS", "bt", 1);
    setenv("UCX_LOG_LEVEL", "info", 1);
    const std::string code = code_of_mmap();
    char** const environment = environ;
    const Group alone =
        Group::Create({.backend = "ucx", .rendezvous = "tcp://127.0.0.1:0", .size = 1});
    stack_t stack{};
    sigaltstack(nullptr, &stack);
    const bool has_fabric = std::filesystem::exists("/sys/class/infiniband");
    if (stack.ss_flags != SS_DISABLE || environ != environment) _exit(2);
    if (signal(SIGSEGV, SIG_DFL) != SIG_DFL) _exit(3);
    if (!has_fabric && code_of_mmap() != code) _exit(4);
    std::fflush(stdout);
    raise(SIGHUP);
  });
  EXPECT_EQ(Reap(child), SIGHUP);
  EXPECT_EQ(ReadFile(output), "") << "UCX logged to standard output";
}

TEST(UcxLoading, WaitsUntilTheBackendIsUsed) {
  EXPECT_EQ(
      Reap(Fork([] {
        plait_backend_info info{sizeof(info)};
        Check(plait_backend_describe("ucx", &info));
        Group::Create({.rendezvous = "tcp://127.0.0.1:0", .size = 1});
        EXPECT_EQ(ReadFile("/proc/self/maps").find("libucp"), std::string::npos);
        setenv("PLAIT_UCX_ROOT", "/absent", 1);
        EXPECT_TRUE(FailsWith([] { Check(plait_backend_probe("ucx")); }, PLAIT_ERROR_UNAVAILABLE,
                              {"/absent/lib/libucp.so.0", "install UCX"}));
      })),
      0);
}

}  // namespace
}  // namespace plait::testing
