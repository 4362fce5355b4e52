// What the C++ matcher adds to the kit's, whose own test has the rules of matching.
#include "plugins/boundary/matcher.h"

#include <array>
#include <string>
#include <vector>

#include <gtest/gtest.h>

namespace plait::plugin {
namespace {

struct Receive : plait_posted {
  int number;
};
using IsLost = bool;
using TestMatcher = Matcher<Receive, IsLost>;

TEST(Matcher, DropsTheMessagesBehindALostOne) {
  TestMatcher matcher;
  const auto add = [&](int source, uint32_t tag, char payload, IsLost is_lost = false) {
    matcher.AddMessage({source, 0, tag}, is_lost, as_bytes(std::span(&payload, 1)));
  };
  add(1, 8, 'a', true);
  add(1, 7, 'b');
  add(1, 7, 'c', true);
  add(1, 7, 'd');
  add(2, 7, 'e');
  add(1, 8, 'f');
  add(1, 7, 'g');
  add(1, 9, 'h');
  matcher.DropMessages([](const TestMatcher::Message& message) { return message.header; });
  std::string left;
  for (const uint32_t tag : {7, 8, 9}) {
    while (TestMatcher::Message* message = matcher.FindMessage({PLAIT_ANY_SOURCE, 0, tag})) {
      left += static_cast<char>(matcher.RemoveMessage(*message)->payload()[0]);
    }
  }
  EXPECT_EQ(left, "beh");
}

TEST(Matcher, TakesTheReceivesThatNameASourceInOrder) {
  TestMatcher matcher;
  std::array<Receive, 5> receives{};
  for (int i = 0; const int source : {1, PLAIT_ANY_SOURCE, 2, 1, 3}) {
    receives[i].number = i;
    matcher.AddReceive(receives[i++], {source, 0, 0});
  }
  const auto take = [&](int source) {
    std::vector<int> numbers;
    matcher.TakeReceives(source, [&](const Receive& each) { numbers.push_back(each.number); });
    return numbers;
  };
  EXPECT_EQ(take(1), (std::vector{0, 3}));
  EXPECT_EQ(take(PLAIT_ANY_SOURCE), std::vector{1});
  EXPECT_EQ(take(TestMatcher::kEverySource), (std::vector{2, 4}));
  EXPECT_EQ(matcher.TakeReceive({2, 0, 0}), nullptr);
}

}  // namespace
}  // namespace plait::plugin
