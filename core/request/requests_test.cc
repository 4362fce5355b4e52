#include "core/request/requests.h"

#include <deque>
#include <random>
#include <set>
#include <vector>

#include <gtest/gtest.h>

namespace plait::core {
namespace {

using enum State;

std::set<State> ReachableFrom(State start) {
  std::set<State> reached;
  for (std::vector<State> open{start}; !open.empty();) {
    const State from = open.back();
    open.pop_back();
    for (int i = 0; i <= static_cast<int>(kComplete); ++i) {
      const auto to = static_cast<State>(i);
      if (CanMove(from, to) && reached.insert(to).second) open.push_back(to);
    }
  }
  return reached;
}

TEST(States, AreAllReachableAndAllLeadToComplete) {
  const std::set<State> all = ReachableFrom(kNew);
  EXPECT_EQ(all.size(), static_cast<size_t>(kComplete) + 1);
  for (const State state : all) {
    EXPECT_EQ(ReachableFrom(state).contains(kComplete), state != kComplete);
  }
}

TEST(States, AnIllegalMoveFailsAnAssertion) {
  Requests requests(0);
  Request request;
  EXPECT_DEATH(requests.Move(request, kComplete), "CanMove");
}

TEST(Requests, EachIsInTheListOfItsStateOnly) {
  Requests requests(0);
  std::deque<Request> all(3);
  for (Request& request : all) requests.Move(request, kQueued);
  all[1].failure.emplace();
  requests.Move(all[1], kFailing);
  const Requests::SameState& queue = requests.in<kQueued>();
  EXPECT_EQ(queue.front(), &all[0]);
  EXPECT_EQ(queue.After(all[0]), &all[2]);
  EXPECT_EQ(queue.After(all[2]), nullptr);
  EXPECT_EQ(requests.in<kFailing>().front(), &all[1]);
}

TEST(Requests, ATasksOutcomeReturnsItsRequest) {
  Requests requests(0);
  std::deque<Request> all(2);
  for (Request& request : all) {
    request.view = {.kind = PLAIT_RECV, .count = 2, .element_bytes = 4};
    requests.Move(request, kPosted);
    request.PrepareToPost(requests);
  }
  all[1].Complete({.peer = 3, .bytes = 9});
  all[0].Complete({.status = PLAIT_ERROR_PEER_LOST, .peer = 3});
  EXPECT_EQ(requests.in<kReturned>().front(), &all[1]);
  EXPECT_TRUE(all[1].result.source == 3 && all[1].truncated() && !all[1].fault);
  EXPECT_EQ(all[0].fault->peer, 3);
  EXPECT_EQ(all[1].Report(nullptr), PLAIT_PENDING);
}

TEST(Requests, OneWithNoHandleLivesUntilItIsComplete) {
  Requests requests(0);
  auto owner = std::make_shared<Request>();
  Request& request = *owner;
  const std::weak_ptr<Request> watcher = owner;
  requests.AddPending(request);
  owner.reset();
  for (const State state : {kPosted, kReturned, kCallback}) requests.Move(request, state);
  requests.RemovePending(request);
  EXPECT_FALSE(watcher.expired());
  requests.Move(request, kComplete);
  EXPECT_TRUE(watcher.expired() && requests.pending().empty());
}

TEST(Deadlines, TheEarliestIsFirstThroughAnyChanges) {
  Deadlines deadlines;
  std::deque<Request> all(50);
  std::set<std::pair<Time, Request*>> expected;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int step = 0; step < 5000; ++step) {
    const bool expires = expected.size() > 10 && random() % 3 == 0;
    Request& request = expires ? deadlines.front() : all[random() % all.size()];
    if (Deadlines::Has(request)) {
      expected.erase({request.posted, &request});
      deadlines.Remove(request);
    } else {
      request.posted = Time(std::chrono::seconds(step + random() % 100));
      expected.emplace(request.posted, &request);
      deadlines.Add(request, request.posted);
    }
    ASSERT_EQ(deadlines.next(), expected.empty() ? kNever : expected.begin()->first);
  }
}

}  // namespace
}  // namespace plait::core
