#include <gmock/gmock.h>

#include "core/membership/test_mesh.h"

namespace plait::core {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::StartsWith;

std::vector<std::string> Shrink(TestJob& job, const std::vector<int>& ranks,
                                uint64_t timeout_ms = 30000) {
  return job.Run(ranks,
                 [&](int rank) { return Join(AgreeOnSurvivors(*job.world[rank], timeout_ms)); });
}

TEST(Survivors, AgreeThoughEachBeginsWithDifferentNews) {
  TestJob job(6);
  job.Lose(1, 0);
  job.Lose(4, 5);
  // Each first proposal is made before any news has spread.
  job.world[0]->AnnounceRanks(Event::Kind::kProposal, 0, {0, 2, 3, 4, 5});
  job.world[5]->AnnounceRanks(Event::Kind::kProposal, 0, {0, 1, 2, 3, 5});
  EXPECT_THAT(Shrink(job, {0, 2, 3, 5}), Each("0, 2, 3, 5"));
}

TEST(Survivors, OneRankGoesOnIfAllTheOthersAreProvenDead) {
  TestJob job(3);
  for (const int rank : {1, 2}) job.Lose(rank, 0);
  EXPECT_THAT(Shrink(job, {0}), Each("0"));
}

TEST(Survivors, HalfDoesNotGoOnWithoutAHalfThatMayBeAlive) {
  TestJob job(4);
  for (const int rank : {2, 3}) job.Lose(rank, 0, PeerState::kUnreachable);
  EXPECT_THAT(Shrink(job, {0, 1}), Each(HasSubstr("needs a majority")));
}

TEST(Survivors, ARankThatWasCutOffCannotEvictTheMajorityWhenItIsBack) {
  TestJob job(3);
  job.Lose(2, 0, PeerState::kUnreachable);
  job.Deliver();
  for (const int rank : {0, 1}) job.Lose(rank, 2, PeerState::kUnreachable);
  job.MendAll();
  job.Deliver();
  EXPECT_THAT(Shrink(job, {0, 1}), Each("0, 1"));
}

TEST(Survivors, HalfMayMergeOnlyIfAllOfItIsReady) {
  for (const int ready : {1, 2}) {
    TestJob job(4);
    for (const int rank : {2, 3}) job.Lose(rank, 0, PeerState::kUnreachable);
    for (int rank = 0; rank < ready; ++rank)
      job.world[rank]->Announce(Event::Kind::kReadyToGrow, PLAIT_OK, "");
    const auto agree = [&](int rank) {
      return Join(AgreeOnSurvivors(*job.world[rank], 30000, Quorum::kHalfIfReady));
    };
    EXPECT_THAT(job.Run({0, 1}, agree),
                Each(ready == 2 ? StartsWith("0, 1") : StartsWith("ranks 2, 3 did not")));
  }
}

TEST(Survivors, ARankThatCallsLateIsLeftOut) {
  TestJob job(3);
  // Ranks 0 and 1 have both proposed, so they wait for rank 2 alone.
  for (const int rank : {0, 1})
    job.world[rank]->AnnounceRanks(Event::Kind::kProposal, 0, {0, 1, 2});
  job.Deliver();
  EXPECT_THAT(Shrink(job, {0, 1}, 1000), Each("0, 1"));
  EXPECT_THAT(Shrink(job, {2}), Each(HasSubstr("went on without this one")));
}

}  // namespace
}  // namespace plait::core
