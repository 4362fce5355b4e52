// Which supervisors the ranks of a test run under.
#pragma once

#include <string>
#include <vector>

#include "testing/conformance/suite.h"

namespace plait::conformance {

struct Host {
  std::string name;
  std::string hardware;
  std::vector<int> slots;  // The numbers of its supervisors. The first host has slot 0.
};

struct Placement {
  std::string name;        // Empty when the coordinator has started the supervisors itself.
  std::vector<int> slots;  // By rank.
  bool spans_hosts = false;
};

// The first supervisors, for each size that the test takes.
std::vector<Placement> LocalPlacements(const std::vector<int>& sizes, const Traits& traits);
// For each rank, how many before it share its host.
std::vector<int> LocalRanks(const Placement& placement, const std::vector<Host>& hosts);
// One host, one rank a host, and the whole world, each cut down to the most that the test takes.
std::vector<Placement> JobPlacements(const std::vector<Host>& hosts, const Traits& traits);

}  // namespace plait::conformance
