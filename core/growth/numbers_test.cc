#include "core/growth/numbers.h"

#include <random>

#include <gmock/gmock.h>

namespace plait::core {
namespace {

using ::testing::ElementsAre;

TEST(Numbers, AWantedNumberIsKeptFromThoseThatTakeAny) {
  const std::vector<NumberRequest> parties{{}, {.size = 2, .is_group = true}, {1}, {1}, {0}, {}};
  EXPECT_THAT(AssignNumbers(std::vector{0, 3}, parties), ElementsAre(2, 5, 1, -1, -1, 4));
}

TEST(Numbers, NoTwoProcessesGetOneNumber) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    std::set<int> taken{below(8)};
    for (int more = below(6); more > 0; --more) taken.insert(below(8));
    const std::vector members(taken.begin(), taken.end());
    std::vector<NumberRequest> parties(below(6));
    for (NumberRequest& party : parties) {
      party = below(4) == 0 ? NumberRequest{.size = 1 + below(3), .is_group = true}
                            : NumberRequest{below(11) - 1};
    }
    const std::vector<int> firsts = AssignNumbers(members, parties);
    for (size_t i = 0; i < parties.size(); ++i) {
      if (firsts[i] < 0) {
        ASSERT_TRUE(taken.contains(parties[i].wanted)) << trial;
        continue;
      }
      if (parties[i].wanted != PLAIT_ANY_RANK) ASSERT_EQ(firsts[i], parties[i].wanted) << trial;
      for (int k = 0; k < parties[i].size; ++k) ASSERT_TRUE(taken.insert(firsts[i] + k).second);
    }
  }
}

}  // namespace
}  // namespace plait::core
