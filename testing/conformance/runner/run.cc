#include "testing/conformance/runner/run.h"

#include <algorithm>

#include <gflags/gflags.h>

#include "testing/conformance/generator/shrink.h"
#include "testing/conformance/generator/spec_text.h"
#include "testing/conformance/runner/explanation.h"
#include "testing/conformance/runner/secrets.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"

namespace plait::conformance {
namespace {

// Shrinking starts no trial after this long.
constexpr auto kShrinkingTime = 30s;
// For a trial of one call that is expected to hang.
constexpr int64_t kHangSeconds = 3;

// Empty if the test applies.
std::string WhySkipped(const Traits& traits, const Description& backend) {
  if (traits.where == Where::kDevice && backend.devices.empty()) {
    return "it takes device memory; see --provider";
  }
  if (traits.where == Where::kHost && !backend.devices.empty()) return "it takes host memory";
  if (traits.drives_plugin && backend.name == "auto") {
    return "auto is no plugin; test those that it chooses by their names";
  }
  const uint64_t lacking = LackingCapabilities(traits, backend);
  if (lacking == 0) return "";
  return "the backend does not declare " + tools::Listing(tools::CapabilityNames(lacking));
}

// `flags` names the flags that this test depends on, beyond those that every test does.
std::string RerunAdvice(const Assignment& assignment, const Placement& placement,
                        const std::string& choice, std::vector<const char*> flags) {
  const Secrets secrets(assignment.options);
  std::string advice = placement.name.empty() ? "To run it again: " : "To run it again, launch: ";
  advice += "plait conform " + tools::ShellWord(secrets.Hide(assignment.backend)) +
            (choice.empty() ? "" : " ") + choice;
  if (placement.name.empty() && std::ranges::count(flags, std::string_view("ranks")) == 0) {
    advice += " --ranks=" + std::to_string(placement.slots.size());
  }
  flags.insert(flags.end(), {"options", "provider", "devices", "seed", "timeout"});
  for (const char* name : flags) {
    const gflags::CommandLineFlagInfo flag = gflags::GetCommandLineFlagInfoOrDie(name);
    if (flag.current_value == flag.default_value) continue;
    advice += " --" + flag.name + "=" + tools::ShellWord(secrets.Hide(flag.current_value));
  }
  return advice;
}

std::string CaseAdvice(const Assignment& assignment, const Placement& placement) {
  return RerunAdvice(assignment, placement, "--case=" + tools::ShellWord(assignment.only_case), {});
}

// What a drawn test gives to one group depends on the run's other groups.
std::string TestAdvice(const Assignment& assignment, const Placement& placement, const Case& test) {
  const std::string filter = test.traits.only == Only::kInASoak ? "" : "--filter=" + test.name;
  if (!test.traits.drawn) return RerunAdvice(assignment, placement, filter, {"level"});
  return RerunAdvice(assignment, placement, filter, {"ranks", "level", "minutes", "thresholds"});
}

std::string BrokenRequirementIn(const std::vector<Result>& results, const std::string& otherwise) {
  for (const Result& result : results) {
    if (!result.broken_requirement.empty()) return result.broken_requirement;
  }
  return otherwise;
}

// The drawn calls that the ranks were in when they failed, earliest first. One of them is the
// cause, and the other ranks were a little ahead or behind.
std::vector<Trial> Suspects(std::vector<Result> results) {
  std::ranges::stable_sort(results, {}, [](const Result& result) { return result.call.number; });
  std::vector<Trial> suspects;
  for (const Result& result : results) {
    if (result.problem.empty() || result.call.text.empty()) continue;
    try {
      const Trial trial{ParseSpec(result.call.text), result.call.ranks};
      const bool fits = trial.spec.root < trial.ranks && trial.ranks <= std::ssize(results);
      if (fits && std::ranges::count(suspects, trial) == 0) suspects.push_back(trial);
    } catch (const tools::CannotRun&) {
      continue;  // A faulty plugin has written over the rank's log.
    }
  }
  return suspects;
}

// Each trial has fresh processes, so a crash or a hang shrinks as a wrong element does. Returns
// false if no call fails alone.
bool ShrinkFailure(SupervisorPool& pool, Assignment assignment, const std::vector<Result>& results,
                   Entry& entry) {
  const auto end = std::chrono::steady_clock::now() + kShrinkingTime;
  assignment.test = std::ranges::find(Cases(), Only::kForACase, [](const Case& test) {
                      return test.traits.only;
                    })->name;
  if (std::ranges::any_of(results, &Result::hung)) {
    assignment.timeout_seconds = std::min(assignment.timeout_seconds, kHangSeconds);
  }
  std::string message;
  std::vector<Result> smallest_results;
  bool finished = true;
  const auto fails = [&](const Trial& trial) {
    finished = finished && std::chrono::steady_clock::now() < end;
    // Under a launcher the advice could not name a smaller group.
    Placement placement = entry.placement;
    if (!finished || (!placement.name.empty() && trial.ranks != std::ssize(placement.slots))) {
      return false;
    }
    placement.slots.resize(trial.ranks);
    assignment.only_case = FormatSpec(trial.spec);
    const std::vector<Result> outcome = pool.Run(assignment, placement);
    const std::string explanation = ExplainFailure(outcome);
    if (explanation.empty()) return false;
    smallest_results = outcome;
    message = Describe(trial.spec) + ", on " + std::to_string(trial.ranks) +
              (trial.ranks == 1 ? " rank.\n" : " ranks.\n") + explanation +
              CaseAdvice(assignment, placement);
    return true;
  };
  const std::vector<Trial> suspects = Suspects(results);
  const auto culprit = std::ranges::find_if(suspects, fails);
  if (culprit == suspects.end()) return false;
  const Trial smallest = Shrink(*culprit, fails);
  // A feature that there was no time to try may be innocent.
  entry.requirement = BrokenRequirementIn(
      smallest_results, finished ? BrokenRequirement(smallest.spec) : entry.requirement);
  entry.message = (finished ? "The smallest call that fails: " : "A call that fails: ") + message;
  return true;
}

}  // namespace

uint64_t EffectiveCapabilities(const Description& backend) {
  constexpr uint64_t kReductions = 1 << PLAIT_ALLREDUCE | 1 << PLAIT_REDUCE |
                                   1 << PLAIT_REDUCE_SCATTER | 1 << PLAIT_REDUCE_SCATTERV;
  constexpr uint64_t kNumerics =
      PLAIT_CAPABILITY_NAN_WINS | PLAIT_CAPABILITY_REPRODUCIBLE | PLAIT_CAPABILITY_SUBNORMALS;
  return backend.capabilities | ((backend.native_kinds & kReductions) == 0 ? kNumerics : 0);
}

uint64_t LackingCapabilities(const Traits& traits, const Description& backend) {
  const bool on_device = (backend.capabilities & PLAIT_CAPABILITY_ON_DEVICE) != 0;
  const uint64_t needs =
      traits.needs | (traits.reorders_groups && on_device ? PLAIT_CAPABILITY_TAGGED : 0);
  return needs & ~EffectiveCapabilities(backend);
}

void RunEntry(const Run& run, const Case& test, std::span<Entry> entries, int index) {
  Entry& entry = entries[index];
  entry.message = WhySkipped(test.traits, run.backend);
  if (!entry.message.empty()) {
    entry.outcome = Outcome::kSkipped;
    return;
  }
  const auto lacks_devices = [&](const Entry& each) {
    return !run.backend.devices.empty() &&
           std::ranges::max(LocalRanks(each.placement, run.hosts)) >= std::ssize(run.devices);
  };
  if (lacks_devices(entry)) {
    entry.outcome = Outcome::kNotRun;
    entry.message =
        "it takes a device for each rank, and a host has " + std::to_string(run.devices.size());
    return;
  }
  Assignment assignment = run.assignment;
  assignment.test = test.name;
  for (const int local_rank : LocalRanks(entry.placement, run.hosts)) {
    if (!run.backend.devices.empty()) assignment.devices.push_back(run.devices[local_rank]);
  }
  for (const Entry& each : entries) {
    if (&each == &entry) assignment.group = static_cast<int>(assignment.campaign.groups.size());
    if (lacks_devices(each)) continue;
    assignment.campaign.groups.push_back(static_cast<int>(each.placement.slots.size()));
  }
  if (test.traits.only == Only::kInAFullRun) assignment.timeout_seconds *= 10;

  const auto start = std::chrono::steady_clock::now();
  const std::vector<Result> results = run.pool.Run(assignment, entry.placement);
  entry.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  entry.message = ExplainFailure(results);
  entry.requirement = BrokenRequirementIn(results, entry.requirement);
  if (entry.message.empty()) {
    entry.message = results[0].skipped;
    entry.outcome = entry.message.empty() ? Outcome::kPassed : Outcome::kSkipped;
  } else if (test.traits.only == Only::kForACase) {
    entry.requirement =
        BrokenRequirementIn(results, BrokenRequirement(ParseSpec(assignment.only_case)));
    entry.message += CaseAdvice(assignment, entry.placement);
  } else if (!run.shrinks || !ShrinkFailure(run.pool, assignment, results, entry)) {
    if (run.shrinks && !Suspects(results).empty()) {
      entry.message +=
          "That call passes alone, so the cause lies in earlier calls, or in timing.\n";
    }
    entry.message += TestAdvice(assignment, entry.placement, test);
  }
}

}  // namespace plait::conformance
