// What the process holds, to tell a leak from what a library takes once and keeps.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <gtest/gtest.h>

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

// A pool or a cache stops growing, and a thread that is just ending counts once. So only what grows
// in every one of several periods is a leak.
class LeakCheck {
 public:
  // After the work that warms up.
  LeakCheck();

  // `least` is the growth of each kind that is suspect in the period that has just ended. Zero
  // means that none is.
  void EndPeriod(const Usage& least) { samples_.push_back({Usage::Now(), least}); }
  // `work` is what all the periods did: "12 groups".
  ::testing::AssertionResult NothingLeaked(const std::string& work) const;

 private:
  struct Sample {
    Usage usage;
    Usage least{};
  };

  std::vector<Sample> samples_;
};

}  // namespace plait::conformance
