// Running one test on one group, and shrinking its failure.
#pragma once

#include <string>
#include <vector>

#include "testing/conformance/runner/report.h"
#include "testing/conformance/runner/supervisor_pool.h"
#include "testing/conformance/suite.h"

namespace plait::conformance {

// Where the core does the reducing, its own guarantees hold whatever the plugin declares.
uint64_t EffectiveCapabilities(const Description& backend);
// The capabilities that the test needs and the backend lacks. Any of them skips the test.
uint64_t LackingCapabilities(const Traits& traits, const Description& backend);

// What every test of a run shares.
struct Run {
  SupervisorPool& pool;
  Assignment assignment;
  const Description& backend;
  const std::vector<Host>& hosts;
  std::vector<int> devices;  // By local rank.
  bool shrinks;
};

// Sets the outcome of `entries[index]`, and for a shrunk failure its requirement. `entries` are all
// of the test's.
void RunEntry(const Run& run, const Case& test, std::span<Entry> entries, int index);

}  // namespace plait::conformance
