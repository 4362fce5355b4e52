#include "testing/conformance/runner/placement.h"

#include <algorithm>
#include <numeric>

namespace plait::conformance {
namespace {

std::vector<int> FirstSlots(size_t count) {
  std::vector<int> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}

}  // namespace

std::vector<Placement> LocalPlacements(const std::vector<int>& sizes, const Traits& traits) {
  std::vector<Placement> placements;
  for (const int size : sizes) {
    if (size < traits.fewest_ranks || size > traits.most_ranks) continue;
    placements.push_back({"", FirstSlots(size)});
  }
  return placements;
}

std::vector<int> LocalRanks(const Placement& placement, const std::vector<Host>& hosts) {
  std::vector<int> local_ranks;
  std::vector<int> seen(hosts.size());
  for (const int slot : placement.slots) {
    const auto host = std::ranges::find_if(
        hosts, [&](const Host& each) { return std::ranges::count(each.slots, slot) != 0; });
    local_ranks.push_back(seen[host - hosts.begin()]++);
  }
  return local_ranks;
}

std::vector<Placement> JobPlacements(const std::vector<Host>& hosts, const Traits& traits) {
  const Host& largest =
      *std::ranges::max_element(hosts, {}, [](const Host& host) { return host.slots.size(); });
  std::vector<int> one_each;
  size_t total = 0;
  for (const Host& host : hosts) {
    one_each.push_back(host.slots.front());
    total += host.slots.size();
  }
  std::vector<int> world = FirstSlots(total);
  if (std::ssize(world) > traits.most_ranks && hosts.size() > 1) {
    // A world that is cut down should still have both a local and a remote peer of rank 0.
    world = {0};
    for (const int slot : largest.slots) {
      if (slot != 0 && std::ssize(world) < traits.most_ranks) world.push_back(slot);
    }
    if (&largest == &hosts.front()) {
      if (std::ssize(world) == traits.most_ranks) world.pop_back();
      world.push_back(hosts.back().slots.front());
    }
  }

  std::vector<Placement> placements;
  for (Placement placement :
       {Placement{"one-host", largest.slots}, Placement{"one-a-host", one_each, hosts.size() > 1},
        Placement{"world", world, hosts.size() > 1}}) {
    std::vector<int>& slots = placement.slots;
    slots.resize(std::min<size_t>(slots.size(), traits.most_ranks));
    if (std::ssize(slots) < traits.fewest_ranks ||
        std::ranges::count(placements, slots, &Placement::slots) != 0) {
      continue;
    }
    placements.push_back(std::move(placement));
  }
  return placements;
}

}  // namespace plait::conformance
