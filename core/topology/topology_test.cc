#include "core/topology/topology.h"

#include <gtest/gtest.h>

namespace plait::core {
namespace {

TEST(Topology, NumbersHostsByTheirFirstRank) {
  const Topology topology(std::vector{7, 3, 7, 7}, 2);
  ASSERT_EQ(topology.count(), 2);
  EXPECT_TRUE(std::ranges::equal(topology.members(0), std::vector{0, 2, 3}));
  EXPECT_TRUE(std::ranges::equal(topology.members(1), std::vector{1}));
  EXPECT_EQ(topology.local_rank(), 1);
  EXPECT_EQ(topology.smallest(), 1);
}

}  // namespace
}  // namespace plait::core
