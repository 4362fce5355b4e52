#include "testing/conformance/runner/terminal.h"

#include <cstdio>

#include "testing/conformance/runner/explanation.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"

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

void PrintTestEnd(std::span<const Entry> entries) {
  if (entries[0].outcome == Outcome::kSkipped) {
    std::printf(" skipped: %s", entries[0].message.c_str());
  }
  std::printf("\n");
  for (const Finding& finding : Findings(entries)) {
    std::printf("\n--- %s ---\nBroken rule: %s\n%s\n\n", finding.title.c_str(),
                RequirementText(finding.first->requirement).c_str(),
                tools::Printable(finding.message).c_str());
  }
}

void PrintVerdict(const Report& report) {
  std::printf("%s: %s (%s).\n", Title(report).c_str(), report.Headline().c_str(),
              report.Scope().c_str());
  if (report.Verdict() == "partial") {
    for (const std::string& omission : report.Omissions()) {
      std::printf("Not a full run: %s.\n", tools::Printable(omission).c_str());
    }
  }
  if (!report.full_level_only.empty()) {
    std::printf("Left out of the filter's tests, since they need --level=full: %s.\n",
                tools::Listing(report.full_level_only).c_str());
  }
  std::printf("%s\n", report.Totals().c_str());
}

}  // namespace plait::conformance
