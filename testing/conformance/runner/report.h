// The record of a run.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "testing/conformance/runner/placement.h"
#include "testing/conformance/runner/protocol.h"

namespace plait::conformance {

enum class Outcome : uint8_t { kPassed, kFailed, kSkipped, kNotRun, kNotChosen };

constexpr const char* kUsualRanks = "1,2,3,4,5,6,7,8";

struct Entry {
  // "3", or under a launcher "world/3".
  std::string Group() const;

  std::string requirement;
  std::string test;
  Placement placement;
  // A test that never runs stays failed.
  Outcome outcome = Outcome::kFailed;
  std::string message = "it was not run";
  double seconds = 0;
};

struct Requirement {
  std::string id;
  std::string text;
  // The worst of its tests'. Skipped only if all of them were.
  Outcome outcome = Outcome::kNotChosen;
  std::vector<const Entry*> entries{};
};

// In words, as docs/requirements.md has it.
std::string RequirementText(const std::string& id);

struct UndeclaredCapability {
  std::string name;
  bool supplied_by_core;
  std::vector<std::string> skips;  // The requirements that have a test which needs it.
};

struct Report {
  // "conforms", "partial" or "failed".
  std::string Verdict() const;
  // The verdict for a reader.
  std::string Headline() const;
  int Count(Outcome outcome) const;
  // "quick level, at 1, 2, 3 ranks", and any filter.
  std::string Scope() const;
  std::string Totals() const;
  // What keeps it from being a full run; nothing if it is one.
  std::vector<std::string> Omissions() const;
  // Every requirement, whether or not this run chose it.
  std::vector<Requirement> Requirements() const;
  std::vector<UndeclaredCapability> Undeclared() const;

  Description backend;
  std::string options;
  std::string level;
  std::string filter;
  std::vector<int> ranks;  // Empty under a launcher.
  std::vector<Host> hosts;
  uint64_t seed;
  std::string date;
  std::string only_case;             // From --case.
  std::vector<uint64_t> thresholds;  // Swept: the backend's size options, and --thresholds.
  double minutes = 0;                // Of a soak.
  bool stopped_early = false;        // By --fail-fast.
  // Tests that --filter names, and that this level does not run.
  std::vector<std::string> full_level_only;
  std::vector<Entry> entries;
  std::vector<Inventory> inventories;  // By host.
};

}  // namespace plait::conformance
