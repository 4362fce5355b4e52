#include "core/membership/event_log.h"

#include <gtest/gtest.h>

namespace plait::core {
namespace {

std::string CreationErrorAfterDeathsOf(std::initializer_list<int> ranks) {
  EventLog log(4);
  for (const int rank : ranks) log.Add({.kind = Event::Kind::kDead, .rank = rank});
  return log.CreationCause().value_or(Cause{}).message;
}

TEST(EventLog, CreationNamesRankZeroOnceWhicheverDeathWasHeardFirst) {
  const std::string advice = " died; see its output for why, or shrink the group";
  EXPECT_EQ(CreationErrorAfterDeathsOf({}), "");
  EXPECT_EQ(CreationErrorAfterDeathsOf({2, 3}), "rank 2" + advice);
  EXPECT_EQ(CreationErrorAfterDeathsOf({0, 2}), "rank 0" + advice);
  EXPECT_EQ(CreationErrorAfterDeathsOf({2, 0}),
            "rank 2" + advice + "; rank 0 died too, which may be the cause");
}

TEST(EventLog, AnUnreachableRankIsGoneButNotProvenGoneUntilItsDeathIsProven) {
  EventLog log(3);
  log.Add({.kind = Event::Kind::kUnreachable, .rank = 2, .reason = "is cut off"});
  EXPECT_TRUE(log.Gone(2));
  EXPECT_FALSE(log.ProvenGone(2));
  EXPECT_EQ(log.CollectiveCause(1)->message, "rank 2 is cut off");
  EXPECT_EQ(log.PointToPointCause(0, 2)->message, "rank 2 is cut off");
  EXPECT_FALSE(log.PointToPointCause(0, 1));
  log.Add({.kind = Event::Kind::kDead, .rank = 2});
  EXPECT_TRUE(log.ProvenGone(2));
  EXPECT_TRUE(log.CollectiveCause(1)->message.starts_with("rank 2 died;"));
}

TEST(EventLog, LostAreThoseGoneAndThoseSilentAfterATimeout) {
  const Time start = Clock::now();
  EventLog log(5);
  EXPECT_EQ(log.Lost(start), std::vector<int>());
  log.Add({.kind = Event::Kind::kLeft, .rank = 4});
  log.Add({.kind = Event::Kind::kDead, .rank = 1});
  log.Add({.kind = Event::Kind::kTimedOut, .rank = 0, .heard = start});
  for (const int rank : {0, 3}) log.Add({.kind = Event::Kind::kResponsive, .rank = rank});
  EXPECT_EQ(log.Lost(start), std::vector({1, 4}));
  EXPECT_EQ(log.Lost(start + 1s), std::vector({1, 2, 4}));
}

}  // namespace
}  // namespace plait::core
