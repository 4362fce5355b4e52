// Telling the vendor why a test failed.
#pragma once

#include <string>
#include <vector>

#include "testing/conformance/runner/protocol.h"

namespace plait::conformance {

// Empty if every rank passed.
std::string Account(const std::vector<Result>& results);

}  // namespace plait::conformance
