#include "core/membership/bootstrap.h"

#include <gmock/gmock.h>

#include "core/membership/test_mesh.h"

namespace plait::core {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::StartsWith;

constexpr uint64_t kLongMs = 30000;

std::string AllgatherRanks(Membership& membership, uint64_t timeout_ms = kLongMs,
                           const Membership* parent = nullptr) {
  Bootstrap bootstrap(membership, Deadline::In(timeout_ms), parent);
  return Join(bootstrap.Allgather(Cat(membership.rank())));
}

TEST(Bootstrap, AllgatherGivesEveryBlobInRankOrder) {
  for (std::vector<int> ranks{0}; ranks.size() <= 9; ranks.push_back(std::ssize(ranks))) {
    TestJob job(std::ssize(ranks));
    EXPECT_THAT(job.Run(ranks, [&](int rank) { return AllgatherRanks(*job.world[rank]); }),
                Each(Join(ranks)));
  }
}

TEST(Bootstrap, AllgatherAmongSomeRanksTakesBlobsOfAnyLength) {
  TestJob job(5);
  const std::vector<int> ranks{4, 0, 1};
  const auto blob = [](int rank) { return std::string(rank * kMeshFragmentBytes, 'a' + rank); };
  const auto results = job.Run(ranks, [&](int rank) {
    const auto blobs =
        Bootstrap(*job.world[rank], Deadline::In(kLongMs)).Allgather(ranks, blob(rank));
    return blobs == std::vector{blob(4), blob(0), blob(1)} ? "same" : "different";
  });
  EXPECT_THAT(results, Each("same"));
}

TEST(Bootstrap, OneRanksFailureIsEveryRanksError) {
  TestJob job(4);
  Bootstrap checker(*job.world[0], Deadline::In(kLongMs));
  EXPECT_NO_THROW(checker.Check());
  Bootstrap(*job.world[2], Deadline::In(kLongMs)).Abort(Error(PLAIT_ERROR_SYSTEM, "no link"));
  EXPECT_THAT(job.Run({0, 1, 3}, [&](int rank) { return AllgatherRanks(*job.world[rank]); }),
              Each("no link"));
  EXPECT_THROW(checker.Check(), Error);
}

TEST(Bootstrap, TheFirstDeadlineEndsItForAllAndNamesWhoIsMissing) {
  TestJob job(3);
  job.Silence(2);
  EXPECT_THAT(
      job.Run({0, 1},
              [&](int rank) { return AllgatherRanks(*job.world[rank], rank == 1 ? 1 : kLongMs); }),
      Each(::testing::AllOf(StartsWith("rank 1 timed out after 1 ms; "),
                            ::testing::HasSubstr("2 did not respond"))));
}

TEST(Bootstrap, ASubgroupFailsIfAMemberIsShrinkingTheParent) {
  TestJob job(3);
  job.Lose(2, 1);
  job.world[1]->AnnounceRanks(Event::Kind::kProposal, 0, {0, 1});
  Membership subgroup(job.mesh(0), 3, {0, 1});
  EXPECT_THAT(
      job.Run({0}, [&](int) { return AllgatherRanks(subgroup, kLongMs, job.world[0].get()); }),
      ElementsAre(
          StartsWith("the parent group has failed, and its rank 1 is shrinking it: rank 2 died")));
}

}  // namespace
}  // namespace plait::core
