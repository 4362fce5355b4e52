#include "core/membership/membership.h"

#include <gmock/gmock.h>

#include "core/membership/test_mesh.h"

namespace plait::core {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;
using Kind = Event::Kind;

// Empty if the collective can still finish.
std::string WhyNot(Membership& membership, int64_t sequence) {
  return membership.Read(
      [&](const EventLog& log) { return log.CollectiveCause(sequence).value_or(Cause{}).message; });
}

TEST(Membership, AnEventReachesEveryMemberOverFewMessages) {
  constexpr int kSize = 64;
  TestJob job(kSize);
  job.world[9]->Announce(Kind::kFailed, PLAIT_ERROR_ABORTED, "no more");
  EXPECT_EQ(WhyNot(*job.world[0], 1), "");
  EXPECT_LE(job.Deliver(), kSize * 11) << "each has 2 log2 N - 1 neighbors";
  for (const auto& member : job.world) EXPECT_EQ(WhyNot(*member, 1), "no more");
}

TEST(Membership, AListenerHearsEachEventOnceEvenIfItCameEarlier) {
  TestJob job(8);
  job.Lose(3, 2);
  job.Deliver();
  std::vector<Kind> heard;
  job.world[0]->Listen([&](Kind kind) { heard.push_back(kind); });
  job.Lose(3, 4);
  job.world[5]->Leave("exited");
  job.Deliver();
  job.world[0]->Listen(nullptr);
  EXPECT_THAT(heard, ElementsAre(Kind::kDead, Kind::kLeft));
}

TEST(Membership, AGoodbyeFailsOnlyTheCollectivesThatItsRankMissed) {
  TestJob job(3);
  job.world[1]->Finished(7);
  job.world[1]->CountSends(1);
  job.world[1].reset();
  job.Deliver();
  EXPECT_EQ(WhyNot(*job.world[0], 7), "");
  EXPECT_EQ(WhyNot(*job.world[0], 8), "rank 1 left the group after collective #7");
  EXPECT_EQ(
      job.world[0]->Read([](const EventLog& log) { return log.PointToPointCause(0, 1); })->message,
      "rank 1 left the group with sends unfinished");
}

TEST(Membership, ATimeoutNamesTheLateAndTheSilent) {
  TestJob job(4);
  for (const auto& member : job.world) member->Finished(0);
  for (const int rank : {0, 1}) job.world[rank]->Called(1);
  job.Silence(3);
  job.world[0]->Announce(Kind::kTimedOut, PLAIT_ERROR_TIMEOUT, "too slow");
  job.Deliver();
  for (const int rank : {0, 1, 2}) {
    EXPECT_THAT(WhyNot(*job.world[rank], 1),
                StartsWith("too slow; rank 2 had not called it; rank 3 did not respond"));
  }
}

TEST(Membership, ClosesTheRingAroundThoseThatLeft) {
  TestJob job(16);
  // Five is no power of two, in either direction.
  for (int rank = 1; rank < 16; ++rank) {
    if (rank == 5) continue;
    job.world[rank].reset();
    job.Deliver();
    job.Tick(kRingRepairDelay);
  }
  job.world[5]->Announce(Kind::kOpenDeviceRequest, PLAIT_OK, "nccl");
  job.Deliver();
  EXPECT_TRUE(job.world[0]->Read(
      [](const EventLog& log) { return log.Find(Kind::kOpenDeviceRequest, 5) != nullptr; }));
}

TEST(Membership, ANewEpochRenumbersAndForgetsTheLossesOutsideIt) {
  TestJob job(3);
  for (const int observer : {0, 2}) job.Lose(1, observer);
  const auto next = job.world[2]->NextEpoch(3, {0, 2});
  EXPECT_EQ(next->epoch(), 1);
  EXPECT_EQ(next->rank(), 1);
  EXPECT_EQ(next->RankOf(1), -1);
  EXPECT_EQ(WhyNot(*next, 1), "");
  EXPECT_THAT(WhyNot(*job.world[2], 1), StartsWith("rank 1 died"));
  EXPECT_THAT(WhyNot(*job.world[2]->NextEpoch(5, {1, 2}), 1), StartsWith("rank 0 died"));
}

}  // namespace
}  // namespace plait::core
