#include "core/membership/call_votes.h"

#include <algorithm>
#include <deque>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <gtest/gtest.h>

namespace plait::core {
namespace {

constexpr uint64_t kPredicted = 1;

// Each rank makes its call, unless that is 0, while messages arrive in a random order. Returns the
// ranks that may launch.
std::vector<int> Launchers(const std::vector<uint64_t>& calls, std::mt19937& random) {
  const int size = static_cast<int>(calls.size());
  std::vector<std::function<void()>> steps;
  std::deque<CallVotes> ranks;
  std::vector<uint64_t> votes(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(rank, size, [&](int to, std::string_view body) {
      steps.emplace_back([&, to, frame = std::string(body)] { ranks[to].OnFrame(frame); });
    });
    if (calls[rank] == 0) continue;
    steps.emplace_back(
        [&, rank] { votes[rank] = ranks[rank].Add(calls[rank], calls[rank] == kPredicted); });
  }
  std::set<int> launchers;
  while (!steps.empty()) {
    std::swap(steps[random() % steps.size()], steps.back());
    const std::function<void()> step = std::move(steps.back());
    steps.pop_back();
    step();
    for (int rank = 0; rank < size; ++rank) {
      if (votes[rank] != 0 && ranks[rank].Won(votes[rank])) launchers.insert(rank);
    }
  }
  for (int rank = 0; rank < size; ++rank) {
    if (calls[rank] != 0 && votes[rank] == 0) launchers.insert(rank);
  }
  return {launchers.begin(), launchers.end()};
}

TEST(CallVotes, RanksThatAgreeLaunchWithoutThoseThatHaveNotCalled) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<uint64_t> calls(2 + trial % 12);
    std::vector<int> callers;
    for (int rank = 0; rank < std::ssize(calls); ++rank) {
      if (random() % 2 != 0) calls[callers.emplace_back(rank)] = 1 + trial % 5;
    }
    EXPECT_EQ(Launchers(calls, random), callers) << "trial " << trial;
  }
}

TEST(CallVotes, DifferentCallsAreNeverBothLaunched) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<uint64_t> calls(2 + trial % 7);
    std::ranges::generate(calls, [&] { return random() % 4; });
    std::set<uint64_t> launched;
    for (const int rank : Launchers(calls, random)) launched.insert(calls[rank]);
    ASSERT_LE(launched.size(), 1U) << "trial " << trial;
  }
}

}  // namespace
}  // namespace plait::core
