// Makes drawn calls, and checks all that can be checked of each.
#pragma once

#include <span>
#include <vector>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {

// Several calls are all posted before any is waited for. `number` is the same on every member, and
// differs from call to call.
::testing::AssertionResult CallsWork(Rank& rank, const Group& group, std::span<const Spec> specs,
                                     uint64_t number);

// Makes the calls of `draws` that belong to this test's group. Each posted send is followed by a
// second.
::testing::AssertionResult DrawsWork(Rank& rank, const Group& group,
                                     const std::vector<Draw>& draws);

}  // namespace plait::conformance
