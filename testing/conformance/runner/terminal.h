// What a run prints.
#pragma once

#include <span>

#include "testing/conformance/runner/report.h"

namespace plait::conformance {

void PrintBeginning(const Report& report);
// A test has one line, which grows as each group finishes. Its failures follow it.
void PrintTestName(const Entry& entry);
void PrintOutcome(const Entry& entry);
void PrintTestEnd(std::span<const Entry> entries);
void PrintVerdict(const Report& report);

}  // namespace plait::conformance
