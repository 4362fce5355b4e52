#include "testing/conformance/runner/terminal.h"

#include <cstdio>

#include "tools/cli/arguments.h"

namespace plait::conformance {
namespace {

std::string Title(const Report& report) {
  return tools::Printable(report.backend.name + " " + report.backend.version);
}

}  // namespace

void PrintBeginning(const Report& report) {
  std::printf("Testing %s: %s.\n", Title(report).c_str(), report.Scope().c_str());
}

void PrintTestName(const Entry& entry) {
  std::printf("%-7s %-44s", entry.requirement.c_str(), entry.test.c_str());
  std::fflush(stdout);
}

void PrintOutcome(const Entry& entry) {
  if (entry.outcome == Outcome::kSkipped) return;
  std::printf(" %s:%s", entry.Group().c_str(),
              entry.outcome == Outcome::kPassed   ? "ok"
              : entry.outcome == Outcome::kNotRun ? "not-run"
                                                  : "FAILED");
  std::fflush(stdout);
}

void PrintTestEnd(const Report& /*report*/, std::span<const Entry> entries) {
  if (entries[0].outcome == Outcome::kSkipped) {
    std::printf(" skipped: %s", entries[0].message.c_str());
  }
  std::printf("\n");
  for (const Entry& entry : entries) {
    if (entry.outcome != Outcome::kFailed) continue;
    std::printf("\n--- %s %s with %s ranks ---\n%s\n\n", entry.requirement.c_str(),
                entry.test.c_str(), entry.Group().c_str(), tools::Printable(entry.message).c_str());
  }
}

void PrintVerdict(const Report& report) {
  const bool failed = report.Count(Outcome::kFailed) != 0;
  std::printf("%s %s (%s).\n%s\n", Title(report).c_str(), failed ? "does not conform" : "conforms",
              report.Scope().c_str(), report.Totals().c_str());
}

}  // namespace plait::conformance
