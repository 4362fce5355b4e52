#include "core/health/board.h"

#include <gtest/gtest.h>

namespace plait::core {
namespace {

std::string CreationErrorAfterDeathsOf(std::initializer_list<int> ranks) {
  Board board(4);
  for (const int rank : ranks) board.Add({.kind = Notice::Kind::kDead, .rank = rank});
  return board.CreationCause().value_or(Cause{}).message;
}

TEST(Board, CreationNamesRankZeroOnceWhicheverDeathWasHeardFirst) {
  const std::string advice = " died; see its output for why, or shrink the group";
  EXPECT_EQ(CreationErrorAfterDeathsOf({}), "");
  EXPECT_EQ(CreationErrorAfterDeathsOf({2, 3}), "rank 2" + advice);
  EXPECT_EQ(CreationErrorAfterDeathsOf({0, 2}), "rank 0" + advice);
  EXPECT_EQ(CreationErrorAfterDeathsOf({2, 0}),
            "rank 2" + advice + "; rank 0 died too, which may be the cause");
}

TEST(Board, AnUnreachableRankIsGoneButNotCeasedUntilItsDeathIsProven) {
  Board board(3);
  board.Add({.kind = Notice::Kind::kUnreachable, .rank = 2, .reason = "is cut off"});
  EXPECT_TRUE(board.Gone(2));
  EXPECT_FALSE(board.Ceased(2));
  EXPECT_EQ(board.CollectiveCause(1)->message, "rank 2 is cut off");
  EXPECT_EQ(board.TransferCause(0, 2)->message, "rank 2 is cut off");
  EXPECT_FALSE(board.TransferCause(0, 1));
  board.Add({.kind = Notice::Kind::kDead, .rank = 2});
  EXPECT_TRUE(board.Ceased(2));
  EXPECT_TRUE(board.CollectiveCause(1)->message.starts_with("rank 2 died;"));
}

TEST(Board, LostAreThoseGoneAndThoseSilentAtARollCall) {
  const Time start = Clock::now();
  Board board(5);
  EXPECT_EQ(board.Lost(start), std::vector<int>());
  board.Add({.kind = Notice::Kind::kLeft, .rank = 4});
  board.Add({.kind = Notice::Kind::kDead, .rank = 1});
  board.Add({.kind = Notice::Kind::kOverdue, .rank = 0, .heard = start});
  for (const int rank : {0, 3}) board.Add({.kind = Notice::Kind::kPresent, .rank = rank});
  EXPECT_EQ(board.Lost(start), std::vector({1, 4}));
  EXPECT_EQ(board.Lost(start + 1s), std::vector({1, 2, 4}));
}

}  // namespace
}  // namespace plait::core
