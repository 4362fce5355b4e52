// Many pending requests. //tools/benchmarks/drivers:pending_requests measures what they cost.
#include <unistd.h>

#include <cstdlib>

#include "testing/harness/errors.h"
#include "testing/harness/matching.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

void ExpectMatches(const std::string& backend, int size = 2) {
  EXPECT_TRUE(RunRanks(size, [&](GroupConfig config) {
    config.backend = backend;
    const Group world = Group::Create(config);
    ForEachWayToMatch(world, [&](int source, bool sends_first) {
      MatchInReverse(world, kSanitized ? 4000 : 32'000, source, sends_first);
    });
  }));
}

TEST(ManyInReverseOrder, MatchOnShm) { ExpectMatches("shm"); }
TEST(ManyInReverseOrder, MatchOnTheExample) { ExpectMatches("example"); }
TEST(ManyInReverseOrder, MatchWithinARank) { ExpectMatches("shm", 1); }

TEST(ManyInReverseOrder, MatchOnMpi) {
  if (kSanitized) GTEST_SKIP() << "Open MPI is not built for the sanitizers";
  const std::string path = "plugins/mpi/libplait_mpi.so";
  // In a child, since the ranks must be the first to load it.
  if (Reap(Fork([&] { _exit(plait_backend_probe(path.c_str())); })) != 0) {
    ASSERT_EQ(std::getenv("PLAIT_REQUIRE_ALL"), nullptr);
    GTEST_SKIP() << "built without Open MPI";
  }
  ExpectMatches(path);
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
