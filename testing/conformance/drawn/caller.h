// Makes drawn calls, and checks all that can be checked of each.
#pragma once

#include <span>
#include <vector>

#include "testing/conformance/cases/support.h"
#include "testing/conformance/process/facts.h"

namespace plait::conformance {

class Caller {
 public:
  // Once the backend is loaded.
  explicit Caller(Rank& rank);

  // Several calls are all posted before any is waited for. `number` is the same on every member,
  // and differs from call to call.
  ::testing::AssertionResult Call(const Group& group, std::span<const Spec> specs, uint64_t number);
  // Those of `draws` that are for this test's group. A posted send has a second one behind it.
  ::testing::AssertionResult CallAll(const Group& group, const std::vector<Draw>& draws);
  // What is too slow to compare after each call.
  ::testing::AssertionResult ProcessIsUnchanged();

 private:
  Rank& rank_;
  std::vector<Facts> facts_;
};

}  // namespace plait::conformance
