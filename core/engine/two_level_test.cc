// shm+NAME on pretended hosts, with the example plugin as NAME.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <string_view>

#include "testing/harness/engines.h"
#include "testing/plugins/wrapper.h"

namespace {

// A letter for each rank's host, and this rank's.
std::string_view places;
char own_place = 0;

// Ranks share a host if they find each other's sockets, so each host gets names of its own.
int CallOnOwnHost(long call, int socket, const sockaddr* address, socklen_t length) {
  sockaddr_un name{};
  if (own_place != 0 && address->sa_family == AF_UNIX && length == sizeof(name)) {
    std::memcpy(&name, address, length);
    if (std::string_view(&name.sun_path[1], length / 2).starts_with("plait-host-")) {
      name.sun_path[1] = own_place;
      address = reinterpret_cast<const sockaddr*>(&name);
    }
  }
  return static_cast<int>(syscall(call, socket, address, length));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" PLAIT_EXPORT int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  return CallOnOwnHost(SYS_bind, socket, address, length);
}
extern "C" PLAIT_EXPORT int connect(int socket, const sockaddr* address, socklen_t length) {
  return CallOnOwnHost(SYS_connect, socket, address, length);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

const plait_plugin* example = nullptr;
bool offers_cancel = true;
std::atomic<int> local_tasks = 0;
std::atomic<int> remote_tasks = 0;

const plait_plugin* CountingEntry(const plait_host* host) {
  static plait_plugin table = *(example = example_plugin_entry(host));
  table.name = "counting";
  if (!offers_cancel) table.cancel = nullptr;
  table.post = [](plait_transport* self, const plait_task* const* tasks, uint64_t count) {
    for (const plait_task* task : std::span(tasks, count)) {
      if (task->peer >= 0) ++(places[task->peer] == own_place ? local_tasks : remote_tasks);
    }
    example->post(self, tasks, count);
  };
  return &table;
}

::testing::AssertionResult RunOnHosts(std::string_view hosts, bool cancels,
                                      const std::function<void(const Group&)>& body) {
  return RunRanks(static_cast<int>(hosts.size()), [&](GroupConfig config) {
    places = hosts;
    own_place = hosts[config.rank];
    offers_cancel = cancels;
    Check(plait_backend_register(CountingEntry));
    config.backend = "shm+counting";
    const Group world = Group::Create(config);
    body(world);
    world.Barrier();
  });
}

TEST(TwoLevels, NothingWithinAHostReachesThePlugin) {
  for (const std::string_view hosts : {"abab", "aaa"}) {
    EXPECT_TRUE(RunOnHosts(hosts, hosts == "abab", [&](const Group& world) {
      for (int distance = 1; distance < world.size(); ++distance) {
        const int self = world.rank();
        const int from = (self + world.size() - distance) % world.size();
        const auto out = conformance::Message::To(self, (self + distance) % world.size(), 70000);
        const auto in = conformance::Message::From(self, from, 70000);
        std::vector<Request> requests = world.PostBatch(std::array{out.op(), in.op()});
        requests[0].Wait();
        EXPECT_EQ(requests[1].Wait().source, from);
        EXPECT_TRUE(in.Verify());
      }
      EXPECT_TRUE(conformance::Works(world, {.kind = PLAIT_ALLTOALL, .count = 2}));
      EXPECT_EQ(local_tasks, 0);
      EXPECT_EQ(remote_tasks != 0, hosts == "abab");
    }));
  }
}

// Rank 2 keeps a window of receives posted, while the others send numbered messages, small and
// large. Named receives are mixed with those from any source.
void ReceiveInEachSendersOrder(const Group& world) {
  constexpr int kReceiver = 2;
  constexpr int kEach = 600;
  constexpr size_t kLarge = 10000;
  const auto length = [](int number) { return number % 7 == 3 ? kLarge : 1; };
  if (world.rank() != kReceiver) {
    for (int number = 0; number < kEach; ++number) {
      const std::vector<int> data(length(number), number * 10 + world.rank());
      world.Run(Send(data.data(), data.size(), kReceiver).Tag(5));
    }
    return;
  }
  std::vector<int> next(world.size());
  for (int left = kEach * (world.size() - 1), round = 0; left > 0; ++round) {
    std::vector<std::vector<int>> rooms(std::min(left, 1 + round % 9), std::vector<int>(kLarge));
    // Named only if the others in the window cannot use up that rank's messages.
    const int named = round % world.size();
    const bool can_name = named != kReceiver && next[named] + std::ssize(rooms) <= kEach;
    std::vector<Request> requests;
    for (std::vector<int>& room : rooms) {
      const int source = can_name && requests.size() % 3 == 1 ? named : PLAIT_ANY_SOURCE;
      requests.push_back(world.Post(Recv(room.data(), room.size(), source).Tag(5)));
    }
    for (size_t i = 0; i < rooms.size(); ++i, --left) {
      const plait_result result = requests[i].Wait();
      const int number = next.at(result.source)++;
      std::vector<int> expected(length(number), number * 10 + result.source);
      ASSERT_EQ(result.bytes, expected.size() * sizeof(int));
      expected.resize(kLarge);
      ASSERT_EQ(rooms[i], expected);
    }
  }
}

TEST(TwoLevels, AnySourceKeepsEachSendersOrder) {
  EXPECT_TRUE(RunOnHosts("abaab", true, [](const Group& world) {
    ReceiveInEachSendersOrder(world);
    EXPECT_EQ(local_tasks, 0);
  }));
}

TEST(TwoLevels, AnySourceWorksOverAPluginThatCannotCancel) {
  EXPECT_TRUE(RunOnHosts("abaab", false, ReceiveInEachSendersOrder));
}

TEST(TwoLevels, AnySourceThatTimesOutTakesNoLaterMessage) {
  EXPECT_TRUE(RunOnHosts("aba", true, [](const Group& world) {
    int abandoned = -1;
    if (world.rank() == 0) {
      EXPECT_TRUE(FailsWith([&] { world.Run(Recv(&abandoned, 1, PLAIT_ANY_SOURCE).Timeout(5ms)); },
                            PLAIT_ERROR_TIMEOUT));
    }
    world.Barrier();
    int value = world.rank();
    if (world.rank() != 0) return void(world.Run(Send(&value, 1, 0)));
    int sum = 0;
    for (int i = 0; i < 2; ++i) {
      const int source = world.Run(Recv(&value, 1, PLAIT_ANY_SOURCE)).source;
      EXPECT_EQ(value, source);
      sum += value;
    }
    EXPECT_EQ(sum, 3);
    EXPECT_EQ(abandoned, -1);
  }));
}

TEST(TwoLevels, NeitherLevelStarvesTheOther) {
  constexpr int kEach = 100;
  EXPECT_TRUE(RunOnHosts("aab", true, [](const Group& world) {
    int value = 0;
    if (world.rank() != 0) {
      for (int i = 0; i <= kEach; ++i) world.Run(Send(&value, 1, 0).Tag(i / kEach));
      return;
    }
    // After these, both levels hold all their messages.
    for (const int source : {1, 2}) world.Run(Recv(&value, 1, source).Tag(1));
    std::array<int, 3> early{};
    for (int i = 0; i < 2 * kEach; ++i) {
      const int source = world.Run(Recv(&value, 1, PLAIT_ANY_SOURCE)).source;
      if (i < kEach / 2) ++early.at(source);
    }
    EXPECT_GT(early[1], 0);
    EXPECT_GT(early[2], 0);
  }));
}

}  // namespace
}  // namespace plait::testing
