// The order of sends and receives that is worst for a matcher that searches a list.
#pragma once

#include <functional>
#include <vector>

#include "testing/harness/ranks.h"

namespace plait::testing {

// Rank 0 sends `count` messages to the last rank, whose receives have the opposite order of tags.
inline void MatchInReverse(const Group& group, int count, int source, bool sends_first) {
  const int receiver = group.size() - 1;
  std::vector<int> sent(count);
  std::vector<int> received(count, -1);
  std::vector<Request> requests;
  for (const bool sending : {sends_first, !sends_first}) {
    for (int i = 0; i < count && group.rank() == (sending ? 0 : receiver); ++i) {
      const int tag = sending ? i : count - 1 - i;
      sent[tag] = tag;
      requests.push_back(group.Post(sending ? Send(&sent[tag], 1, receiver, tag)
                                            : Recv(&received[tag], 1, source, tag)));
    }
    group.Barrier();
  }
  for (Request& request : requests) request.Wait();
  if (group.rank() == receiver) ASSERT_EQ(received, sent);
}

// Each way in which messages and receives meet.
inline void ForEachWayToMatch(const Group& group,
                              const std::function<void(int source, bool sends_first)>& body) {
  for (const int source : {0, int{PLAIT_ANY_SOURCE}}) {
    if (source == PLAIT_ANY_SOURCE && group.size() == 1) continue;  // It means any other rank.
    for (const bool sends_first : {false, true}) {
      SCOPED_TRACE(::testing::Message() << "from " << source << ", sends first: " << sends_first);
      body(source, sends_first);
    }
  }
}

}  // namespace plait::testing
