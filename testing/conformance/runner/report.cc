#include "testing/conformance/runner/report.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "testing/conformance/runner/run.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"
#include "tools/support/child.h"

namespace plait::conformance {
namespace {

// The build takes the file from docs/requirements.md.
std::vector<Requirement> ReadRequirements() {
  const auto path = std::filesystem::path(tools::OwnPath()).replace_filename("requirements.tsv");
  std::ifstream table(path);
  std::vector<Requirement> requirements;
  for (std::string id, text; std::getline(table, id, '\t') && std::getline(table, text);) {
    requirements.push_back({id, text});
  }
  if (requirements.empty()) {
    throw tools::CannotRun("cannot read " + path.string() + "; install Plait again");
  }
  return requirements;
}

}  // namespace

std::string RequirementText(const std::string& id) {
  static const std::vector<Requirement> all = ReadRequirements();
  const auto found = std::ranges::find(all, id, &Requirement::id);
  return found != all.end() ? found->text : id;
}

std::string Entry::Group() const {
  return (placement.name.empty() ? "" : placement.name + "/") +
         std::to_string(placement.slots.size());
}

std::string Report::Verdict() const {
  if (Count(Outcome::kFailed) != 0) return "failed";
  return Omissions().empty() ? "conforms" : "partial";
}

std::string Report::Headline() const {
  const std::string verdict = Verdict();
  return verdict == "failed"    ? "Does not conform"
         : verdict == "partial" ? "PARTIAL RUN: nothing failed, but this does not show conformance"
                                : "Conforms, in a full run";
}

int Report::Count(Outcome outcome) const {
  return static_cast<int>(std::ranges::count(entries, outcome, &Entry::outcome));
}

std::string Report::Scope() const {
  std::vector<std::string> sizes;
  for (const int size : ranks) sizes.push_back(std::to_string(size));
  for (const Host& host : hosts) {
    if (ranks.empty()) sizes.push_back(std::to_string(host.slots.size()));
  }
  return level + " level, " +
         (!ranks.empty()      ? "at "
          : hosts.size() == 1 ? "on a host of "
                              : "on hosts of ") +
         tools::Listing(sizes) + " ranks" +
         (backend.devices.empty() ? "" : ", on " + tools::Printable(backend.devices)) +
         (only_case.empty() ? "" : ", only the call " + only_case) +
         (filter.empty() ? "" : ", only the tests that match " + filter);
}

std::string Report::Totals() const {
  const int not_run = Count(Outcome::kNotRun);
  return std::to_string(Count(Outcome::kPassed)) + " passed, " +
         std::to_string(Count(Outcome::kFailed)) + " failed, " +
         std::to_string(Count(Outcome::kSkipped)) + " skipped" +
         (not_run == 0 ? "" : ", " + std::to_string(not_run) + " not run for lack of devices");
}

std::vector<std::string> Report::Omissions() const {
  std::vector<std::string> omissions;
  if (level == "soak") {
    omissions.emplace_back("a soak has only a random mix of calls");
  } else if (level != "full") {
    omissions.push_back("the " + level + " level draws fewer calls, and not the largest");
  }
  if (!only_case.empty()) omissions.push_back("only the call " + only_case + " was made");
  if (stopped_early) omissions.emplace_back("it stopped at the first failure");
  if (!filter.empty()) omissions.push_back("only the tests that match " + filter + " were chosen");
  std::vector<std::string> sizes;
  for (const std::string& size : tools::ParseList("ranks", kUsualRanks)) {
    if (std::ranges::count(ranks, std::stoi(size)) == 0) sizes.push_back(size);
  }
  if (ranks.empty()) {
    omissions.emplace_back("a launcher's job decided the group sizes");
  } else if (!sizes.empty()) {
    omissions.push_back("there were no groups of " + tools::Listing(sizes) + " ranks");
  }
  if (Count(Outcome::kNotRun) != 0) omissions.emplace_back("some groups lacked devices");
  return omissions;
}

std::vector<Requirement> Report::Requirements() const {
  std::vector<Requirement> requirements = ReadRequirements();
  for (Requirement& requirement : requirements) {
    for (const Entry& entry : entries) {
      if (entry.requirement == requirement.id) requirement.entries.push_back(&entry);
    }
    for (const Outcome outcome :
         {Outcome::kSkipped, Outcome::kPassed, Outcome::kNotRun, Outcome::kFailed}) {
      if (std::ranges::count(requirement.entries, outcome, &Entry::outcome) != 0) {
        requirement.outcome = outcome;
      }
    }
  }
  return requirements;
}

std::vector<UndeclaredCapability> Report::Undeclared() const {
  std::vector<UndeclaredCapability> undeclared;
  if (backend.abi.empty()) return undeclared;  // It never loaded.
  for (uint64_t bit = 1; !tools::CapabilityNames(bit).empty(); bit *= 2) {
    if ((backend.capabilities & bit) != 0) continue;
    UndeclaredCapability& each = undeclared.emplace_back(UndeclaredCapability{
        tools::CapabilityNames(bit)[0], (EffectiveCapabilities(backend) & bit) != 0});
    for (const Case& test : Cases()) {
      const bool skipped = (LackingCapabilities(test.traits, backend) & bit) != 0;
      if (skipped && std::ranges::count(each.skips, test.requirement) == 0) {
        each.skips.push_back(test.requirement);
      }
    }
  }
  return undeclared;
}

}  // namespace plait::conformance
