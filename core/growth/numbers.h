// Member numbers. A member keeps its number while others are lost and admitted, and its rank is its
// place in the order of the numbers. So once every lost member is replaced, all have their old
// ranks again.
#pragma once

#include <algorithm>
#include <set>
#include <span>
#include <vector>

#include "plait/plait.h"

namespace plait::core {

struct NumberRequest {
  int wanted = PLAIT_ANY_RANK;
  int size = 1;
  bool is_group = false;  // Its members come after all others, in their own order.
};

// The first number of each party, or -1 for one that wants a number which a member or an earlier
// party has.
inline std::vector<int> AssignNumbers(std::span<const int> members,
                                      std::span<const NumberRequest> parties) {
  std::set<int> taken(members.begin(), members.end());
  std::vector<int> firsts(parties.size(), -1);
  for (size_t i = 0; i < parties.size(); ++i) {
    const int wanted = parties[i].wanted;
    if (wanted != PLAIT_ANY_RANK && taken.insert(wanted).second) firsts[i] = wanted;
  }
  int lowest = 0;
  for (size_t i = 0; i < parties.size(); ++i) {
    if (parties[i].wanted != PLAIT_ANY_RANK || parties[i].is_group) continue;
    while (!taken.insert(lowest).second) ++lowest;
    firsts[i] = lowest;
  }
  int next = *taken.rbegin() + 1;
  for (size_t i = 0; i < parties.size(); ++i) {
    if (!parties[i].is_group) continue;
    firsts[i] = next;
    next += parties[i].size;
  }
  return firsts;
}

}  // namespace plait::core
