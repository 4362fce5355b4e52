// One operation at every size at which a backend may change its method.
#pragma once

#include <cstdint>
#include <vector>

#include "testing/conformance/generator/campaign.h"

namespace plait::conformance {

// The largest block that a level's sweep has, thresholds aside.
uint64_t LargestSweptBytes(Level level);

// A logarithmic grid, and each power of two and threshold with the element before and after it.
// A threshold may be meant for a block, for all the blocks together, or for a rank's share of one,
// so all three are swept. The other dimensions are random. In random order.
std::vector<Draw> DrawSweep(const Campaign& campaign, plait_kind kind);

}  // namespace plait::conformance
