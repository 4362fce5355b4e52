// Telling the vendor why a test failed.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "testing/conformance/runner/protocol.h"
#include "testing/conformance/runner/report.h"

namespace plait::conformance {

// What each rank saw, the likely cause first. Ranks that saw the same share one paragraph. Empty if
// every rank passed.
std::string ExplainFailure(const std::vector<Result>& results);

// One test's failure, in every group where it had the same cause.
struct Finding {
  const Entry* first;
  std::string title;    // "COL-3 Allreduce with 2, 3 ranks".
  std::string message;  // The first group's.
};

std::vector<Finding> Findings(std::span<const Entry> entries);

}  // namespace plait::conformance
