// Gloo's own hazards, beyond what the conformance suite tries.
#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <numeric>
#include <set>
#include <thread>

#include <gmock/gmock.h>

#include "testing/harness/engines.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;
using conformance::Exercise;
using conformance::Message;
using conformance::PassesAround;
using conformance::Works;

constexpr uint64_t kMiB = 1 << 20;

auto RunGloo(int size, const std::string& options, const std::function<void(const Group&)>& body) {
  return RunRanks(size, [&](GroupConfig config) {
    config.backend = "gloo";
    config.options = options;
    body(Group::Create(config));
  });
}

int ThreadsNamed(const std::string& name) {
  int count = 0;
  for (const std::filesystem::path& task : std::filesystem::directory_iterator("/proc/self/task")) {
    count += ReadFile(task / "comm") == name + "\n" ? 1 : 0;
  }
  return count;
}

uint64_t WriteCalls() {
  const std::string counts = ReadFile("/proc/self/io");
  return std::stoull(counts.substr(counts.find("syscw:") + 6));
}

constexpr int kMaxDescriptor = 256;

int SocketOption(int fd, int name) {
  int value = 0;
  socklen_t bytes = sizeof(value);
  return getsockopt(fd, SOL_SOCKET, name, &value, &bytes) == 0 ? value : 0;
}

std::set<int> TcpSockets(bool listening) {
  std::set<int> sockets;
  for (int fd = STDERR_FILENO + 1; fd < kMaxDescriptor; ++fd) {
    if (SocketOption(fd, SO_PROTOCOL) != IPPROTO_TCP) continue;
    if ((SocketOption(fd, SO_ACCEPTCONN) != 0) == listening) sockets.insert(fd);
  }
  return sockets;
}

// Calls each TCP port that this process opens from now on.
class StrayCaller {
 public:
  enum class Manner { kSilent, kTalks, kResets };

  explicit StrayCaller(Manner manner) : manner_(manner) {}
  int calls() const { return calls_; }

 private:
  void Run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      for (const int fd : TcpSockets(/*listening=*/true)) {
        if (earlier_.contains(fd)) continue;
        // The copy keeps the port from passing to another process meanwhile.
        const int listener = dup(fd);
        if (SocketOption(listener, SO_ACCEPTCONN) != 0) Call(listener);
        close(listener);
      }
    }
  }

  void Call(int listener) {
    sockaddr_storage address{};
    socklen_t bytes = sizeof(address);
    auto* const name = reinterpret_cast<sockaddr*>(&address);
    if (getsockname(listener, name, &bytes) != 0) return;
    const int fd = socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (connect(fd, name, bytes) == 0 || errno == EINPROGRESS) ++calls_;
    const std::string words(100, 'x');
    if (manner_ == Manner::kTalks) send(fd, words.data(), words.size(), MSG_NOSIGNAL);
    const linger reset{.l_onoff = 1, .l_linger = 0};
    if (manner_ == Manner::kResets) setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
    close(fd);
  }

  const Manner manner_;
  const std::set<int> earlier_ = TcpSockets(/*listening=*/true);
  std::atomic<int> calls_ = 0;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

// Debian's Gloo takes the first caller for its peer, and ends the process if that one has reset.
TEST(Gloo, StrayCallersHarmNoGroupThatOpens) {
  using enum StrayCaller::Manner;
  for (const StrayCaller::Manner manner : {kSilent, kTalks, kResets}) {
    EXPECT_TRUE(RunGloo(3, "", [&](const Group& world) {
      const StrayCaller caller(manner);
      for (int rounds_with_calls = 0; rounds_with_calls < 10;) {
        const int before = caller.calls();
        ASSERT_TRUE(PassesAround(world.Subgroup({0, 1, 2}), 1));
        int called = caller.calls() > before ? 1 : 0;
        world.Run(Allreduce(&called, &called, 1, PLAIT_MAX));
        rounds_with_calls += called;
      }
    }));
  }
}

// Gloo's arithmetic has no bfloat16 and a faulty float16, and its allgather divides by its count.
TEST(Gloo, OwnCollectivesAreRightAtEverySize) {
  for (const int size : {2, 3, 6}) {
    EXPECT_TRUE(RunGloo(size, "native_bytes=0", [](const Group& world) {
      for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_BROADCAST, PLAIT_ALLGATHER}) {
        for (const uint64_t count : {0, 1, 5, 600001}) {
          for (const plait_type type : {PLAIT_INT8, PLAIT_FLOAT16, PLAIT_BFLOAT16, PLAIT_FLOAT64}) {
            if (count > 5 && type != PLAIT_FLOAT16) continue;
            ASSERT_TRUE(Works(world, {kind, count, type, PLAIT_SUM, 1, count == 5}));
          }
        }
      }
      EXPECT_TRUE(Works(world, {.count = 1001, .type = PLAIT_INT32, .reduction = PLAIT_AVERAGE}));
      EXPECT_TRUE(
          Works(world, {.count = 1001, .reduction = PLAIT_MAX, .values = conformance::kNans}));
      EXPECT_EQ(ThreadsNamed("plait-gloo-work"), 1);
    }));
  }
}

// Gloo ends the process when a message is longer than its receive.
TEST(Gloo, UncheckedDisagreementIsAnErrorAndNoCrash) {
  EXPECT_TRUE(RunGloo(2, "check=off", [](const Group& world) {
    const Exercise exercise(world, {PLAIT_ALLGATHER, kMiB * (1 + world.rank())});
    EXPECT_TRUE(FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_MISMATCH));
  }));
}

// One timeout inside Gloo would close every connection.
TEST(Gloo, TimeoutWithOnePeerSparesTheOthers) {
  const Signals signals;
  EXPECT_TRUE(RunGloo(3, "", [&](const Group& world) {
    const int self = world.rank();
    EXPECT_TRUE(PassesAround(world, 1));
    if (self == 2) return void(signals.Wait("over"));
    if (self == 1) {
      EXPECT_TRUE(FailsWith([&] { world.Run(Message::To(1, 2, kMiB).op().Timeout(50ms)); },
                            PLAIT_ERROR_TIMEOUT));
    }
    const Message message = self == 1 ? Message::To(1, 0, kMiB) : Message::From(0, 1, kMiB);
    world.Run(message.op());
    EXPECT_TRUE(message.Verify());
    signals.Set("over");
  }));
}

// The large message's data dies with its sender, and the small one must not take its place.
TEST(Gloo, MessageBehindALostOneIsNotReceived) {
  const Signals signals;
  EXPECT_TRUE(RunGloo(2, "", [&](const Group& world) {
    std::vector<char> data(kMiB);
    if (world.rank() == 0) {
      const Request large = world.Post(Send(data.data(), data.size(), 1));
      world.Run(Send(data.data(), 1, 1));
      world.Run(Send(data.data(), 1, 1, 1));
      signals.Wait("arrived");
      _exit(0);
    }
    world.Run(Recv(data.data(), 1, 0, 1));
    signals.Set("arrived");
    for (const uint32_t tag : {2, 0}) {
      EXPECT_TRUE(FailsWith([&] { world.Run(Recv(data.data(), data.size(), 0, tag)); },
                            PLAIT_ERROR_PEER_LOST));
    }
  }));
}

// The application's thread writes to a connection that can take no more.
TEST(Gloo, BrokenConnectionRaisesNoSigpipe) {
  const Signals signals;
  EXPECT_TRUE(RunGloo(2, "", [&](const Group& world) {
    signal(SIGPIPE, SIG_DFL);
    EXPECT_TRUE(PassesAround(world, 1));
    if (world.rank() == 1) return signals.Stop();
    // Stopped, the peer cannot close its end, which would tell Gloo first.
    const pid_t peer = signals.AwaitStopped();
    // On one host, only Gloo connects by TCP.
    for (const int fd : TcpSockets(/*listening=*/false)) shutdown(fd, SHUT_WR);
    EXPECT_TRUE(FailsWith([&] { world.Run(Message::To(0, 1, kMiB).op().Timeout(100ms)); },
                          PLAIT_ERROR_TIMEOUT));
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    EXPECT_EQ(sigismember(&blocked, SIGPIPE), 0);
    kill(peer, SIGCONT);
  }));
}

TEST(Gloo, ItsThreadsEndWithTheLastGroup) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    config.backend = "gloo";
    std::optional<Group> world = Group::Create(config);
    EXPECT_TRUE(Works(*world, {.count = kMiB}));
    EXPECT_EQ(ThreadsNamed("plait-gloo-io"), 1);
    world.reset();
    for (const char* name : {"plait-gloo-io", "plait-gloo-peer", "plait-gloo-work"}) {
      EXPECT_EQ(ThreadsNamed(name), 0) << name;
    }
  }));
}

// The peer is stopped, so all but a window of the sends queue up. They then share frames, and most
// are offered, since the receives come late.
TEST(Gloo, QueuedMessagesKeepTheirOrderAndShareFrames) {
  constexpr int kMessages = 50000;
  const Signals signals;
  EXPECT_TRUE(RunGloo(2, "", [&](const Group& world) {
    EXPECT_TRUE(PassesAround(world, 1));
    std::vector<int> numbers(kMessages);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::vector<Request> requests;
    if (world.rank() == 0) {
      const pid_t peer = signals.AwaitStopped();
      const uint64_t before = WriteCalls();
      for (const int& each : numbers) requests.push_back(world.Post(Send(&each, 1, 1, each % 2)));
      kill(peer, SIGCONT);
      world.Run(Send(numbers.data(), 1, 1, 2));
      for (Request& each : requests) each.Wait();
      EXPECT_LT(WriteCalls() - before, kMessages);
      return;
    }
    signals.Stop();
    std::vector<int> received(kMessages);
    world.Run(Recv(received.data(), 1, 0, 2));
    for (const int tag : {1, 0}) {
      for (int i = tag; i < kMessages; i += 2) {
        requests.push_back(world.Post(Recv(&received[i], 1, i % 3 ? 0 : PLAIT_ANY_SOURCE, tag)));
      }
    }
    for (Request& each : requests) each.Wait();
    EXPECT_TRUE(received == numbers);
  }));
}

TEST(Gloo, ASenderGetsOnlyAFewMiBAheadOfItsReceiver) {
  constexpr size_t kMessages = 8000;
  EXPECT_TRUE(RunGloo(2, "", [&](const Group& world) {
    std::vector<char> data(1024);
    if (world.rank() == 1) {
      world.Run(Recv(data.data(), 1, 0, 1));
      world.Barrier();
      for (size_t i = 0; i < kMessages; ++i) world.Run(Recv(data.data(), data.size(), 0));
      return;
    }
    std::vector<Request> sends;
    while (sends.size() < kMessages) sends.push_back(world.Post(Send(data.data(), data.size(), 1)));
    world.Run(Send(data.data(), 1, 1, 1));
    EXPECT_EQ(plait_request_wait_for(sends[1000].get(), 0, nullptr), PLAIT_OK);
    EXPECT_EQ(plait_request_wait_for(sends[4096].get(), 0, nullptr), PLAIT_PENDING);
    world.Barrier();
    for (Request& each : sends) each.Wait();
  }));
}

// One rank runs out, at each step of a group's creation in turn.
TEST(Gloo, RunningOutOfDescriptorsNamesTheLimit) {
  EXPECT_TRUE(RunGloo(3, "", [&](const Group& world) {
    std::vector<int> taken;
    if (world.rank() == 1) {
      const rlimit limit{256, 256};
      ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
      for (int fd = 0; (fd = dup(STDERR_FILENO)) >= 0;) taken.push_back(fd);
    }
    for (int room = 1; room < 64; ++room) {
      if (world.rank() == 1) close(taken[taken.size() - room]);
      if (room < 8) continue;  // The core's own share.
      try {
        EXPECT_TRUE(Works(world.Subgroup({0, 1, 2}), {}));
        EXPECT_GT(room, 8);
        return;
      } catch (const Error& error) {
        EXPECT_NE(error.status(), PLAIT_ERROR_PEER_LOST) << error.what();
        EXPECT_TRUE(world.rank() != 1 || error.status() == PLAIT_ERROR_LIMIT) << error.what();
        EXPECT_THAT(error.what(), ::testing::HasSubstr("ulimit -n"));
      }
    }
    ADD_FAILURE() << "no group could be made";
  }));
}

// While it lives, the process can start no thread: none could have so large a stack.
class NoMoreThreads {
 public:
  NoMoreThreads() {
    pthread_getattr_default_np(&usual_);
    pthread_attr_t vast;
    pthread_attr_init(&vast);
    pthread_attr_setstacksize(&vast, size_t{1} << 60);
    pthread_setattr_default_np(&vast);
  }
  ~NoMoreThreads() { pthread_setattr_default_np(&usual_); }

 private:
  pthread_attr_t usual_;
};

TEST(Gloo, RunningOutOfThreadsNamesTheLimit) {
  const std::vector<std::function<void(const Group&)>> calls_that_start_one{
      [](const Group& world) { world.Run(Message::To(world.rank(), 1 - world.rank(), 1).op()); },
      [](const Group& world) { world.Run(Exercise(world, {.count = kMiB}).op()); },
  };
  for (const auto& call : calls_that_start_one) {
    EXPECT_TRUE(RunGloo(2, "", [&](const Group& world) {
      EXPECT_TRUE(Works(world, {}));
      const NoMoreThreads limit;
      EXPECT_TRUE(FailsWith([&] { call(world); }, PLAIT_ERROR_LIMIT, {"ulimit -u"}));
    }));
  }
}

}  // namespace
}  // namespace plait::testing
