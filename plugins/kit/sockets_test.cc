// The example, and its port to TCP, on real sockets in one thread.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <functional>

#include <gtest/gtest.h>

#include "plugins/kit/test_ranks.h"

extern "C" const plait_plugin* example_plugin_entry(const plait_host* host);
extern "C" const plait_plugin* tcp_plugin_entry(const plait_host* host);

namespace plait::kit {
namespace {

// Opens two ranks. Rank 1 only calls, so it can open within rank 0's allgather.
class Sockets : public ::testing::TestWithParam<plait_plugin_entry_function> {
 protected:
  // `meanwhile` runs once rank 0 listens, and returns whether rank 1 comes.
  plait_status Open(const std::function<bool(const plait_kit_address&)>& meanwhile =
                        [](const plait_kit_address&) { return true; }) {
    std::array<std::string, 2> blobs;
    Setup first = SetupOf(0, blobs);
    first.before_gathering = [&] {
      plait_kit_address address{};
      std::memcpy(&address, blobs[0].data(), sizeof(address));
      const Setup second = SetupOf(1, blobs);
      first.is_hopeless = !meanwhile(address);
      if (!first.is_hopeless) EXPECT_EQ(plugin_->open(&second, &ranks_[1]), PLAIT_OK);
    };
    return plugin_->open(&first, &ranks_[0]);
  }

  bool Wakes(int rank, int timeout_ms) {
    pollfd armed{plait_kit_arm(ranks_[rank]), POLLIN, 0};
    return armed.fd < 0 || poll(&armed, 1, timeout_ms) > 0;
  }

  void Await(int rank, const Task& task) {
    while (task.pending()) ASSERT_TRUE(ranks_.Step() || Wakes(rank, 30000));
  }

  Ranks ranks_{2};

 private:
  struct Setup : plait_setup {
    std::array<std::string, 2>* blobs;
    std::function<void()> before_gathering = [] {};
    bool is_hopeless = false;
  };

  static Setup SetupOf(int rank, std::array<std::string, 2>& blobs) {
    const auto allgather = [](const plait_setup* given, const void* blob, uint64_t bytes,
                              plait_sink sink, void* context) -> plait_status {
      const auto& setup = static_cast<const Setup&>(*given);
      (*setup.blobs)[setup.rank].assign(static_cast<const char*>(blob), bytes);
      setup.before_gathering();
      for (const std::string& each : *setup.blobs) sink(context, each.data(), each.size());
      return PLAIT_OK;
    };
    const auto check = [](const plait_setup* setup) -> plait_status {
      return static_cast<const Setup*>(setup)->is_hopeless ? PLAIT_ERROR_TIMEOUT : PLAIT_OK;
    };
    return {
        {.rank = rank, .size = 2, .address = "127.0.0.1", .allgather = allgather, .check = check},
        &blobs};
  }

  const plait_plugin* plugin_ = GetParam()(&kHost);
};

int CallAndSay(const plait_kit_address& address, const std::string& words) {
  const auto* name = reinterpret_cast<const sockaddr*>(address.data);
  const int caller = socket(name->sa_family, SOCK_STREAM, 0);
  EXPECT_EQ(connect(caller, name, address.bytes), 0);
  EXPECT_EQ(send(caller, words.data(), words.size(), MSG_NOSIGNAL), std::ssize(words));
  return caller;
}

TEST_P(Sockets, StrangersNeitherJoinNorStopTheGroup) {
  const std::string wrong_token = std::string(16, 'x') + std::string("\1\0\0\0", 4);
  std::vector<int> strangers;
  ASSERT_EQ(Open([&](const plait_kit_address& address) {
              for (const std::string& words : {wrong_token, Pattern(3), Pattern(500)}) {
                strangers.push_back(CallAndSay(address, words));
              }
              close(CallAndSay(address, ""));
              for (int i = 0; i < 100; ++i) strangers.push_back(CallAndSay(address, ""));
              return true;
            }),
            PLAIT_OK);
  for (const int stranger : strangers) {
    pollfd dropped{stranger, POLLIN, 0};
    ASSERT_EQ(poll(&dropped, 1, 30000), 1);
    close(stranger);
  }
  ranks_.Send(1, 0, 0, "hello");
  const Task& receive = ranks_.Receive(0, 1, 0, 5);
  Await(0, receive);
  EXPECT_EQ(receive.data, "hello");
}

TEST_P(Sockets, OpenGivesUpWhenTheCoreSaysSo) {
  EXPECT_EQ(Open([](const plait_kit_address&) { return false; }), PLAIT_ERROR_TIMEOUT);
}

TEST_P(Sockets, ASleeperWakesOnlyForWork) {
  ASSERT_EQ(Open(), PLAIT_OK);
  ranks_.Send(1, 0, 0, "early");
  EXPECT_FALSE(Wakes(0, 0)) << "for input that no task waits for";
  const Task& receive = ranks_.Receive(0, 1, 0, 5);
  EXPECT_TRUE(Wakes(0, 30000));
  Await(0, receive);

  ranks_.Receive(0, 1, 1, 5);
  pollfd armed{plait_kit_arm(ranks_[0]), POLLIN, 0};
  EXPECT_EQ(poll(&armed, 1, 0), 0);
  plait_kit_abort(ranks_[0]);
  EXPECT_EQ(poll(&armed, 1, 0), 1);
  ranks_.Settle();
  EXPECT_FALSE(Wakes(0, 0)) << "once the abort is carried out";
}

// Rank 1 reads nothing until rank 0 has gone, and first writes to it, which resets a TCP
// connection.
TEST_P(Sockets, EveryCompletedSendOutlivesTheClose) {
  ASSERT_EQ(Open(), PLAIT_OK);
  constexpr size_t kBytes = 4000;
  uint32_t completed = 0;
  for (;; ++completed) {
    const Task& send = ranks_.Send(0, 1, 0, Pattern(kBytes, completed));
    ranks_.Settle();
    if (send.pending()) break;
  }
  ASSERT_GT(completed, 0);
  ranks_.Send(1, 0, 9, "unread");
  ranks_.Close(0);
  ranks_.Send(1, 0, 9, "too late");
  for (uint32_t i = 0; i < completed; ++i) {
    const Task& receive = ranks_.Receive(1, 0, 0, kBytes);
    Await(1, receive);
    ASSERT_TRUE(receive.data == Pattern(kBytes, i)) << i << " of " << completed;
  }
}

INSTANTIATE_TEST_SUITE_P(Kit, Sockets, ::testing::Values(example_plugin_entry, tcp_plugin_entry),
                         [](const auto& each) { return std::string(each.param(&kHost)->name); });

TEST(Backends, AreUnder150Lines) {
  for (const char* path : {"plugins/example/example.c", "testing/plugins/tcp.c"}) {
    std::ifstream source(path);
    ASSERT_TRUE(source) << path;
    EXPECT_LT(std::count(std::istreambuf_iterator<char>(source), {}, '\n'), 150) << path;
  }
}

}  // namespace
}  // namespace plait::kit
