#include "core/growth/numbers.h"

#include <random>

#include <gmock/gmock.h>

namespace plait::core {
namespace {

using ::testing::ElementsAre;

MemberNumber Own(int value) { return {value}; }
MemberNumber Lent(int value) { return {value, true}; }

TEST(Numbers, AWantedNumberIsKeptFromThoseThatTakeAny) {
  const std::vector<NumberRequest> parties{{}, {.size = 2, .is_group = true}, {1}, {1}, {0}, {}};
  EXPECT_THAT(AssignNumbers(std::vector{Own(0), Own(3)}, parties).parties,
              ElementsAre(Lent(2), Lent(5), Own(1), std::nullopt, std::nullopt, Lent(4)));
}

TEST(Numbers, ALentNumberGoesBackToItsReplacement) {
  const Numbering numbering =
      AssignNumbers(std::vector{Own(0), Lent(1), Lent(2)}, std::vector{NumberRequest{1}});
  EXPECT_THAT(numbering.parties, ElementsAre(Own(1)));
  EXPECT_THAT(numbering.members, ElementsAre(Own(0), Lent(3), Lent(2)));
}

TEST(Numbers, NoTwoProcessesGetOneNumber) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<MemberNumber> members;
    for (int value = below(3); value < 8; value += 1 + below(3)) {
      members.push_back({value, below(3) == 0});
    }
    std::vector<NumberRequest> parties(below(6));
    for (NumberRequest& party : parties) {
      party = below(4) == 0 ? NumberRequest{.size = 1 + below(3), .is_group = true}
                            : NumberRequest{below(11) - 1};
    }
    const Numbering numbering = AssignNumbers(members, parties);
    std::set<int> taken;
    for (size_t i = 0; i < members.size(); ++i) {
      ASSERT_TRUE(taken.insert(numbering.members[i].value).second);
      ASSERT_TRUE(members[i].lent || numbering.members[i] == members[i]);
    }
    for (size_t i = 0; i < parties.size(); ++i) {
      const std::optional<MemberNumber> first = numbering.parties[i];
      ASSERT_TRUE(first || taken.contains(parties[i].wanted));
      if (!first) continue;
      ASSERT_TRUE(parties[i].wanted == PLAIT_ANY_RANK || first == Own(parties[i].wanted));
      for (int k = 0; k < parties[i].size; ++k) ASSERT_TRUE(taken.insert(first->value + k).second);
    }
  }
}

}  // namespace
}  // namespace plait::core
