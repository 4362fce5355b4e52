// What the process holds, to tell a leak from what a library takes once and keeps.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "testing/conformance/suite.h"

namespace plait::conformance {

std::vector<int> ListDescriptors();

struct Usage {
  static Usage Now();

  int64_t descriptors = 0;
  int64_t threads = 0;
  int64_t children = 0;
  int64_t mappings = 0;
  int64_t heap_bytes = 0;
  int64_t mapped_bytes = 0;
  int64_t pinned_bytes = 0;
};

// Does a period's work, and returns the least growth of each kind that a leak would have caused in
// it. Zero means that the kind may grow.
using Period = std::function<Usage()>;

// A leak is what grows in every one of `periods`: a pool or a cache stops growing, and a thread
// that is just ending counts only once. The periods end early once nothing has grown on any rank.
// Every rank calls this once, after warming up. `work` says what a period does: "destroys groups".
::testing::AssertionResult NothingLeaks(Rank& rank, const std::string& work, int periods,
                                        const Period& period);

}  // namespace plait::conformance
