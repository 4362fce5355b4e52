// Takes a backend through each part of its life, so that a test can look at the process in between.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "testing/conformance/suite.h"

namespace plait::conformance {

enum class StepThread : uint8_t {
  kMain,
  kSecond,    // A new thread. Its first step is reported as it starts.
  kCallback,  // Mostly the core's progress thread.
};

// Called on the thread that took the step, and never on two at once. A step reads well after
// "during": "the creation of a group".
using AfterStep = std::function<void(StepThread thread, const std::string& step)>;

// For each operation, `types` of the types at a small size and at a large one.
std::vector<Spec> DrawLifeCycleCalls(const Rank& rank, size_t types);

// Loads, probes, opens, calls, fails, aborts and closes. The calls' results are left to other
// tests, since they depend on floating-point modes that the ranks need not share here.
void RunLifeCycle(Rank& rank, const std::vector<Spec>& calls, const AfterStep& after);

}  // namespace plait::conformance
