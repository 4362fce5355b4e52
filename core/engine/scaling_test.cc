// The cost of a request does not grow with the number that are pending.
#include <cstdlib>
#include <ctime>
#include <thread>

#include "testing/harness/engines.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

constexpr int kFew = kSanitized ? 500 : 2000;
constexpr int kTimes = 16;

// Of this thread and the background thread.
double CpuSeconds(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

// The same number of requests, in one heap or in many. Quadratic work would differ kTimes-fold.
void ExpectLinear(const std::function<void(int count)>& work) {
  const double apart = CpuSeconds([&] {
    for (int round = 0; round < kTimes; ++round) work(kFew);
  });
  const double together = CpuSeconds([&] { work(kTimes * kFew); });
  EXPECT_LT(together, 5 * apart + 0.1);
}

// Rank 0 sends to the last rank, whose receives are in reverse order.
void MatchInReverse(const Group& group, int count, int source, bool sends_first) {
  const int receiver = group.size() - 1;
  std::vector<int> sent(count);
  std::vector<int> received(count, -1);
  std::vector<Request> requests;
  for (const bool sending : {sends_first, !sends_first}) {
    for (int i = 0; i < count && group.rank() == (sending ? 0 : receiver); ++i) {
      const int tag = sending ? i : count - 1 - i;
      sent[tag] = tag;
      requests.push_back(group.Post(sending ? Send(&sent[tag], 1, receiver, tag)
                                            : Recv(&received[tag], 1, source, tag)));
    }
    group.Barrier();
  }
  for (Request& request : requests) request.Wait();
  if (group.rank() == receiver) ASSERT_EQ(received, sent);
}

// By default, waiting for the other rank costs no CPU.
void ExpectLinearMatching(const std::string& backend, const char* options = "spin_us=0") {
  EXPECT_TRUE(RunRanks(2, [&](GroupConfig config) {
    config.backend = backend;
    config.options = options;
    const Group world = Group::Create(config);
    for (const int source : {0, int{PLAIT_ANY_SOURCE}}) {
      for (const bool sends_first : {false, true}) {
        SCOPED_TRACE(::testing::Message() << "from " << source << ", sends first: " << sends_first);
        ExpectLinear([&](int count) { MatchInReverse(world, count, source, sends_first); });
      }
    }
  }));
}

TEST(Matching, IsLinearOnShm) { ExpectLinearMatching("shm"); }
TEST(Matching, IsLinearOnTheExample) { ExpectLinearMatching("example"); }

TEST(Matching, IsLinearOnMpi) {
  if (kSanitized) GTEST_SKIP() << "Open MPI is not built for the sanitizers";
  if (std::getenv("PLAIT_QUIET_MACHINE") == nullptr) {
    GTEST_SKIP() << "mpi polls, so on a busy machine its CPU time includes its peer's delays";
  }
  const std::string path = "plugins/mpi/libplait_mpi.so";
  // In a child, since the ranks must be the first to load it.
  if (Reap(Fork([&] { _exit(plait_backend_probe(path.c_str())); })) != 0) {
    ASSERT_EQ(std::getenv("PLAIT_REQUIRE_ALL"), nullptr);
    GTEST_SKIP() << "built without Open MPI";
  }
  ExpectLinearMatching(path, "");  // It has nothing to sleep on, so each sleep takes a millisecond.
}

TEST(Matching, IsLinearWithinARank) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    for (const bool sends_first : {false, true}) {
      ExpectLinear([&](int count) { MatchInReverse(world, count, 0, sends_first); });
    }
  }));
}

TEST(Deadlines, OneThatPassesCostsTheSameHoweverManyArePending) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const Op receive = Recv<int>(nullptr, 0, 0);
    const auto time_out = [&] {
      for (int i = 0; i < 200; ++i) {
        ASSERT_TRUE(FailsWith([&] { world.Run(Op(receive).Timeout(1ms)); }, PLAIT_ERROR_TIMEOUT));
      }
    };
    const double alone = CpuSeconds(time_out);
    const auto pending = world.PostBatch(std::vector(100 * kFew, Op(receive).Tag(1)));
    EXPECT_LT(CpuSeconds(time_out), 5 * alone + 0.1);
  }));
}

TEST(Deadlines, PassInTheirOwnOrder) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    constexpr int kCount = 300;
    std::vector<Request> requests;
    for (int i = 0; i < kCount; ++i) {
      const auto timeout = i % 3 == 0 ? std::chrono::milliseconds(1 + i * 7 % 20) : 1h;
      requests.push_back(world.Post(Recv<int>(nullptr, 0, 0, i).Timeout(timeout)));
    }
    for (int i = 1; i < kCount; i += 3) requests[i].SetTimeout(1ms);
    for (int i = kCount - 1; i >= 0; --i) {
      if (i % 3 == 2) world.Run(Send<int>(nullptr, 0, 0, i));
      EXPECT_EQ(plait_request_wait_for(requests[i].get(), 30000, nullptr),
                i % 3 == 2 ? PLAIT_OK : PLAIT_ERROR_TIMEOUT);
    }
  }));
}

}  // namespace
}  // namespace plait::testing
