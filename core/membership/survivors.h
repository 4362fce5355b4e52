// Agreement on who is left in a group.
#pragma once

#include <cstdint>
#include <vector>

#include "core/membership/membership.h"

namespace plait::core {

// Returns the same ranks, in ascending order, to every caller that is among them, and throws on any
// other. Waits up to `timeout_ms` for a member that is neither heard from nor known to be gone.
std::vector<int> AgreeOnSurvivors(Membership& membership, uint64_t timeout_ms);

}  // namespace plait::core
