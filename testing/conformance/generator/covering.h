// Calls that cover the space: in each class of sizes, every legal pair of values of any two
// dimensions. That is a covering array, built greedily.
#pragma once

#include <optional>
#include <vector>

#include "testing/conformance/generator/campaign.h"

namespace plait::conformance {

// In random order. The smoke level covers the pairs once, over all its sizes together.
std::vector<Draw> DrawCombinations(const Campaign& campaign, std::optional<plait_kind> only = {});

}  // namespace plait::conformance
