// The partners with which a rank exchanges hellos, to prove that a network works. Trying every peer
// would make connections that most jobs never need.
#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace plait::ucx {

// `hosts` names each rank's host. If A is a partner of B, B is one of A. Every rank has a partner
// on the next host. Every two hosts have a pair of partners, unless that takes more than about
// eight for each of their ranks; hosts at power-of-two distances always do.
inline std::vector<int> PartnersOf(int rank, std::span<const std::string> hosts) {
  constexpr size_t kHostsPerRank = 8;
  std::map<std::string, size_t> numbers;
  std::vector<std::vector<int>> members;
  for (int each = 0; each < std::ssize(hosts); ++each) {
    const auto [entry, is_new] = numbers.emplace(hosts[each], members.size());
    if (is_new) members.emplace_back();
    members[entry->second].push_back(each);
  }
  const size_t count = members.size();
  const size_t own = numbers[hosts[rank]];
  const std::vector<int>& here = members[own];
  std::set<int> partners;
  for (size_t step = 1; step < count; ++step) {
    const std::vector<int>& there = members[(own + step) % count];
    const size_t distance = std::min(step, count - step);
    if (!std::has_single_bit(distance) &&
        count > kHostsPerRank * std::min(here.size(), there.size())) {
      continue;
    }
    const size_t pairs = distance == 1 ? std::max(here.size(), there.size()) : 1;
    for (size_t turn = distance; turn < distance + pairs; ++turn) {
      if (here[turn % here.size()] == rank) partners.insert(there[turn % there.size()]);
    }
  }
  return {partners.begin(), partners.end()};
}

}  // namespace plait::ucx
