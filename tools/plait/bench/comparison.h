// `plait bench` on several backends, or with a report.
#pragma once

#include <string>
#include <vector>

namespace plait::tools {

struct Comparison {
  std::vector<std::string> backends;
  std::vector<std::string> flags;  // For each backend's own run.
  int ranks;
  bool csv;
  bool prints;         // Under a launcher, only rank 0 does.
  std::string report;  // Optional.
};

// Runs each backend in its own process, to keep plugins apart. Returns the worst exit code.
int Compare(const Comparison& comparison);

}  // namespace plait::tools
