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

}  // namespace
}  // namespace plait::core
