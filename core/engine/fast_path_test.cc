// A group's blocking calls share one request, and must not see each other in it.
#include <array>
#include <thread>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

// Rank 0's messages are all there before rank 1 goes on, so its receives have no need to wait.
void AfterMessagesOf(std::vector<uint64_t> lengths, const std::function<void(const Group&)>& body) {
  EXPECT_TRUE(RunRanks(2, [&](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const std::array<char, 16> data{};
    for (const uint64_t length : lengths) {
      if (config.rank == 0) world.Run(Send(data.data(), length, 1));
    }
    world.Barrier();
    if (config.rank == 1) body(world);
    world.Barrier();
  }));
}

TEST(BlockingCalls, LeaveNoResultForTheNext) {
  AfterMessagesOf({16}, [](const Group& world) {
    std::array<char, 16> data{};
    EXPECT_EQ(world.Run(Recv(data.data(), 16, 0)).bytes, 16U);
    EXPECT_EQ(world.Run(Send(data.data(), 1, 0)).bytes, 0U);
  });
}

TEST(BlockingCalls, LeaveNoFailureForTheNext) {
  AfterMessagesOf({16, 2, 3, 4}, [](const Group& world) {
    std::array<char, 8> data{};
    const Op receive = Recv(data.data(), 8, 0);
    EXPECT_TRUE(FailsWith([&] { world.Run(receive); }, PLAIT_ERROR_TRUNCATED));
    EXPECT_EQ(world.Run(receive).bytes, 2U);
    EXPECT_TRUE(FailsWith([&] { world.Run(Op(receive).Peer(2)); }, PLAIT_ERROR_INVALID));
    EXPECT_EQ(world.Run(receive).bytes, 3U);
    EXPECT_TRUE(
        FailsWith([&] { world.Run(Op(receive).Tag(1).Timeout(1ms)); }, PLAIT_ERROR_TIMEOUT));
    EXPECT_EQ(world.Run(receive).bytes, 4U);
  });
}

// One thread often completes another's receive, and calls again before that one has its result.
TEST(BlockingCalls, FromSeveralThreadsEachGetTheirOwnResult) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const int peer = 1 - config.rank;
    const auto exchange = [&](uint32_t tag) {
      std::array<char, 8> data{};
      for (int round = 0; round < (kSanitized ? 2000 : 20000); ++round) {
        world.Run(Send(data.data(), tag, peer, tag));
        ASSERT_EQ(world.Run(Recv(data.data(), 8, peer, tag)).bytes, tag);
      }
    };
    const std::jthread other(exchange, 1);
    exchange(2);
  }));
}

}  // namespace
}  // namespace plait::testing
