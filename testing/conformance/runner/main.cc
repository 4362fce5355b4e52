// `plait conform`: chooses the tests, has the supervisors run them, and reports.
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <set>
#include <sstream>

#include <gflags/gflags.h>

#include "testing/conformance/generator/spec_text.h"
#include "testing/conformance/generator/sweep.h"
#include "testing/conformance/runner/formats.h"
#include "testing/conformance/runner/run.h"
#include "testing/conformance/runner/secrets.h"
#include "testing/conformance/runner/terminal.h"
#include "testing/conformance/suite.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"
#include "tools/support/job.h"
#include "tools/support/report.h"

DEFINE_string(ranks, "", "The group sizes, as in 2,3. By default 1 to 8, or a launcher's job.");
DEFINE_string(level, "quick",
              "smoke, for a first look; quick; full, for a certificate; or soak, to burn in.");
DEFINE_double(minutes, 10, "How long a soak lasts.");
DEFINE_string(thresholds, "", "More sizes at which the backend changes its method: 12K,3M.");
DEFINE_string(case, "", "Run only this call, as a failure gives it: allreduce,count=17,in_place.");
DEFINE_bool(fail_fast, false, "Stop at the first failure.");
DEFINE_bool(shrink, true, "Find the smallest call that fails. --shrink=false turns that off.");
DEFINE_string(filter, "",
              "Only these requirements or tests, as in 'COL-*,Barrier'. '-AGE-*' leaves some out.");
DEFINE_string(options, "", "The groups' options: key=value,key=value.");
DEFINE_string(provider, "",
              "Test on this backend's devices. By default, on the backend's own if it has any.");
DEFINE_string(devices, "",
              "The device of each rank on a host, as in 2,3. By default 0,1,2 and so on.");
DEFINE_string(report, "",
              "Also write the results to .json, .xml (JUnit) or .html files: a.json,a.html.");
DEFINE_uint64(seed, 1, "Changes the calls that are drawn, and the data.");
DEFINE_int32(
    timeout, 60,
    "Seconds without progress before a test counts as hung; ten times that for full-only ones.");
DEFINE_bool(list, false, "List the requirements and their tests, and run none.");

namespace plait::conformance {
namespace {

using tools::CannotRun;

constexpr std::array kLevels{"smoke", "quick", "full", "soak"};
constexpr double kMostMinutes = 366 * 24 * 60;

bool IsGiven(const char* flag) { return !gflags::GetCommandLineFlagInfoOrDie(flag).is_default; }

// A glob after a minus leaves tests out.
bool Includes(const std::string& glob) { return !glob.starts_with('-'); }

std::vector<std::string> FilterGlobs() {
  if (tools::Fold(FLAGS_filter).empty()) return {};
  return tools::ParseList("filter", FLAGS_filter);
}

// A filter that names no tests to run chooses all that it does not leave out.
bool FilterNamesTests() { return std::ranges::any_of(FilterGlobs(), Includes); }

std::set<std::string> SelectedTests() {
  std::vector<std::string> globs = FilterGlobs();
  if (!FilterNamesTests()) globs.emplace_back("*");
  std::ranges::stable_partition(globs, Includes);
  std::set<std::string> selected;
  for (const std::string& glob : globs) {
    bool matched = false;
    for (const Case& test : Cases()) {
      for (const std::string& name :
           {test.requirement, test.name, test.requirement + "." + test.name}) {
        if (fnmatch(&glob[Includes(glob) ? 0 : 1], name.c_str(), FNM_CASEFOLD) != 0) continue;
        if (Includes(glob)) {
          selected.insert(test.name);
        } else {
          selected.erase(test.name);
        }
        matched = true;
      }
    }
    if (!matched) {
      throw CannotRun("--filter has \"" + glob + "\", which matches no test; see --list");
    }
  }
  return selected;
}

// By local rank.
std::vector<int> ChosenDevices(const Description& backend) {
  std::vector<int> devices;
  if (tools::Fold(FLAGS_devices).empty()) {
    devices.resize(std::max(backend.device_count, 0));
    std::iota(devices.begin(), devices.end(), 0);
    return devices;
  }
  for (const std::string& text : tools::ParseList("devices", FLAGS_devices)) {
    int device = 0;
    while (device < backend.device_count && std::to_string(device) != text) ++device;
    if (device >= backend.device_count) {
      throw CannotRun("--devices has \"" + text + "\", but the backend has " +
                      (backend.devices.empty() ? "none" : backend.devices));
    }
    devices.push_back(device);
  }
  return devices;
}

// Returns whether the run goes on. With --fail-fast, `entries` are cut after a failure.
bool RunTest(const Run& run, std::span<Entry>& entries) {
  const Case& test = *std::ranges::find(Cases(), entries[0].test, &Case::name);
  PrintTestName(entries[0]);
  bool stop = false;
  int done = 0;
  for (; done < std::ssize(entries) && !stop; ++done) {
    RunEntry(run, test, entries, done);
    PrintOutcome(entries[done]);
    stop = FLAGS_fail_fast && entries[done].outcome == Outcome::kFailed;
  }
  entries = entries.first(done);
  PrintTestEnd(entries);
  return !stop;
}

void RunTests(const Run& run, Report& report) {
  for (auto first = report.entries.begin(); first != report.entries.end();) {
    std::span<Entry> entries(
        first, std::find_if(first, report.entries.end(),
                            [&](const Entry& entry) { return entry.test != first->test; }));
    const bool goes_on = RunTest(run, entries);
    first += std::ssize(entries);
    if (goes_on) continue;
    report.stopped_early = first != report.entries.end();
    report.entries.erase(first, report.entries.end());
    return;
  }
}

Level ChosenLevel() {
  return static_cast<Level>(tools::ParseChoice("level", FLAGS_level, kLevels));
}

// Groups of five, six and eight cost much and differ from the rest mainly in their algorithms. So
// by default, below the full level, only the drawn tests have them.
std::vector<int> ChosenSizes(bool drawn = true) {
  const Level level = ChosenLevel();
  const std::string sizes = IsGiven("ranks")                 ? FLAGS_ranks
                            : !FLAGS_case.empty()            ? "2"
                            : level == Level::kSmoke         ? "1,2,3"
                            : drawn || level == Level::kFull ? kUsualRanks
                                                             : "1,2,3,4,7";
  std::set<int> chosen;
  for (const std::string& size : tools::ParseList("ranks", sizes)) {
    chosen.insert(tools::ParseRankCount("ranks", size));
  }
  return {chosen.begin(), chosen.end()};
}

bool IsPartOfRun(const Case& test) {
  const Level level = ChosenLevel();
  if (!FLAGS_case.empty()) return test.traits.only == Only::kForACase;
  if (level == Level::kSoak) return test.traits.only == Only::kInASoak;
  return test.traits.only == Only::kAlways ||
         (test.traits.only == Only::kInAFullRun && level == Level::kFull);
}

std::vector<uint64_t> GivenThresholds() {
  constexpr uint64_t kLargest = uint64_t{4} << 30;
  std::vector<uint64_t> thresholds;
  if (tools::Fold(FLAGS_thresholds).empty()) return thresholds;
  for (const std::string& text : tools::ParseList("thresholds", FLAGS_thresholds)) {
    uint64_t& bytes = thresholds.emplace_back();
    if (plait_size_parse(text.c_str(), &bytes) != PLAIT_OK || bytes == 0 || bytes > kLargest) {
      throw CannotRun("--thresholds has \"" + text +
                      "\"; give whole sizes from 1 to 4G, as in 12K,1536K,3M");
    }
  }
  return thresholds;
}

// A size option far above the sweep is more likely a pool's size than a threshold.
std::vector<uint64_t> AllThresholds(const Description& backend) {
  std::set<uint64_t> all;
  for (const uint64_t bytes : GivenThresholds()) all.insert(bytes);
  for (const uint64_t bytes : backend.size_options) {
    if (bytes <= 4 * LargestSweptBytes(ChosenLevel())) all.insert(bytes);
  }
  return {all.begin(), all.end()};
}

void CheckFlags(bool launched) {
  if (IsGiven("case")) ParseSpec(FLAGS_case);
  if (ChosenLevel() == Level::kSoak && (IsGiven("case") || IsGiven("filter"))) {
    throw CannotRun("a soak is one test of random calls; leave out --case and --filter");
  }
  if (FLAGS_timeout < 1) throw CannotRun("--timeout must be at least 1 second");
  if (launched && IsGiven("ranks")) {
    throw CannotRun("under a launcher the job's processes decide the groups; leave --ranks out");
  }
  if (IsGiven("minutes") && ChosenLevel() != Level::kSoak) {
    throw CannotRun("--minutes is the length of a soak; add --level=soak");
  }
  if (!(FLAGS_minutes > 0 && FLAGS_minutes <= kMostMinutes)) {
    throw CannotRun("--minutes must be above 0, and at most a year");
  }
  GivenThresholds();
}

// A comma separates two names only after an extension, since a path may contain commas.
std::vector<std::string> ReportFiles() {
  std::vector<std::string> files;
  std::istringstream list(FLAGS_report);
  bool ended = true;
  for (std::string part; std::getline(list, part, ',');) {
    if (ended) files.emplace_back();
    files.back().append(ended ? "" : ",").append(part);
    part = tools::Fold(part);
    ended = part.ends_with(".json") || part.ends_with(".xml") || part.ends_with(".html");
  }
  return files;
}

Report PlanRun(const std::vector<Host>& hosts, bool launched) {
  Report report{.options = Secrets(FLAGS_options).Hide(FLAGS_options),
                .level = kLevels.at(static_cast<int>(ChosenLevel())),
                .filter = FLAGS_filter,
                .hosts = hosts,
                .seed = FLAGS_seed,
                .date = tools::TimeNow(),
                .only_case = FLAGS_case.empty() ? "" : FormatSpec(ParseSpec(FLAGS_case))};
  if (ChosenLevel() == Level::kSoak) report.minutes = FLAGS_minutes;
  if (!launched) report.ranks = ChosenSizes();
  const std::set<std::string> selected = SelectedTests();
  for (const Case& test : Cases()) {
    if (!selected.contains(test.name)) continue;
    if (!IsPartOfRun(test)) {
      if (test.traits.only == Only::kInAFullRun && FilterNamesTests() && FLAGS_case.empty()) {
        report.full_level_only.push_back(test.requirement + " " + test.name);
      }
      continue;
    }
    for (const Placement& placement :
         launched ? JobPlacements(hosts, test.traits)
                  : LocalPlacements(ChosenSizes(test.traits.drawn), test.traits)) {
      if (!FLAGS_case.empty() && ParseSpec(FLAGS_case).root >= std::ssize(placement.slots)) {
        throw CannotRun("the root in --case is no rank of a group of " +
                        std::to_string(placement.slots.size()) + "; give larger --ranks");
      }
      report.entries.push_back({test.requirement, test.name, placement});
    }
  }
  if (report.entries.empty()) {
    throw CannotRun("no test fits the " + report.Scope() +
                    "; `plait conform --list` shows them all");
  }
  for (const std::string& path : ReportFiles()) CheckReportFile(path);
  return report;
}

// GoogleTest's own settings would otherwise reach the ranks, and filter or repeat their one test.
void ClearGoogleTestVariables() {
  std::vector<std::string> names{"XML_OUTPUT_FILE", "TESTBRIDGE_TEST_ONLY",
                                 "TEST_PREMATURE_EXIT_FILE"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("GTEST_")) names.emplace_back(text.substr(0, text.find('=')));
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

int Conclude(Report& report, const SupervisorPool& pool) {
  report.inventories = pool.inventories();
  const bool failed = report.Count(Outcome::kFailed) != 0;
  if (!failed && report.Count(Outcome::kPassed) == 0) {
    throw CannotRun("every chosen test was skipped or not run, so nothing was shown");
  }
  for (const std::string& path : ReportFiles()) WriteReportFile(report, path);
  PrintVerdict(report);
  return failed ? tools::kExitFailed : 0;
}

int Conform(std::span<char* const> arguments) {
  const tools::Usage usage{
      .synopsis =
          "plait conform BACKEND|PATH [--ranks=1,2,3] [--level=smoke|quick|full|soak] "
          "[--filter=GLOB] [--report=FILE]",
      .description =
          "Tests a backend, with real processes as ranks. Exits with 0 if no test fails, 1 "
          "if one does,\nand 2 if it cannot be tested here. Under mpirun, torchrun or "
          "srun it tests across the job's\nhosts, and rank 0 reports.",
      .flags = {"ranks", "level", "minutes", "filter", "case", "thresholds", "options", "provider",
                "devices", "report", "seed", "timeout", "fail_fast", "shrink", "list"},
      .most_operands = 1};
  const std::vector<std::string> operands = tools::ParseArguments(arguments, usage);
  std::ranges::stable_sort(Cases(), [](const Case& a, const Case& b) {
    return strverscmp(a.requirement.c_str(), b.requirement.c_str()) < 0;
  });
  if (FLAGS_list) {
    for (const Case& test : Cases()) {
      std::printf("%s %s\n", test.requirement.c_str(), test.name.c_str());
    }
    return 0;
  }
  if (operands.empty()) throw CannotRun(std::string("name a backend\nUsage: ") + usage.synopsis);
  const std::optional<tools::Launched> job = tools::Launched::Find();
  CheckFlags(job.has_value());

  ClearGoogleTestVariables();
  if (job && job->rank != 0) return SupervisorMain(job->store_url, job->rank, job->size);
  if (!job) setenv("PLAIT_JOB_SECRET", tools::MakeSecret().c_str(), 1);
  SupervisorPool pool = job ? SupervisorPool(*job) : SupervisorPool(ChosenSizes().back());
  const std::vector<Host> hosts = pool.AwaitSupervisors(std::chrono::seconds(FLAGS_timeout));
  Report report = PlanRun(hosts, job.has_value());
  Assignment assignment{.backend = operands[0],
                        .options = FLAGS_options,
                        .provider = FLAGS_provider,
                        .campaign = {.level = ChosenLevel(), .seed = FLAGS_seed},
                        .only_case = report.only_case,
                        .soak_minutes = FLAGS_minutes,
                        .timeout_seconds = FLAGS_timeout};
  try {
    report.backend = pool.Describe(assignment, hosts);
  } catch (const BackendCrashed& error) {
    report.backend = {.name = Secrets(assignment.options).Hide(assignment.backend)};
    for (Entry& entry : report.entries) entry.message = error.what();
    std::printf("%s\n", tools::Printable(error.what()).c_str());
    return Conclude(report, pool);
  }
  assignment.campaign.capabilities = EffectiveCapabilities(report.backend);
  assignment.campaign.on_device = !report.backend.devices.empty();
  assignment.campaign.thresholds = report.thresholds = AllThresholds(report.backend);
  const Run run{pool,        assignment, report.backend, hosts, ChosenDevices(report.backend),
                FLAGS_shrink};
  PrintBeginning(report);
  RunTests(run, report);
  return Conclude(report, pool);
}

int Main(std::span<char* const> arguments) {
  const std::string_view mode = arguments.empty() ? "" : arguments[0];
  if (mode == kSupervisorMode && arguments.size() == 4) {
    return SupervisorMain(arguments[1], std::stoi(arguments[2]), std::stoi(arguments[3]));
  }
  if (mode == kRankMode && arguments.size() == 4) {
    return RankMain(arguments[1], std::stoi(arguments[2]), std::stoi(arguments[3]));
  }
  return Conform(arguments);
}

}  // namespace
}  // namespace plait::conformance

int main(int argc, char** argv) {
  return plait::tools::RunCommand(
      [&] { return plait::conformance::Main({argv + 1, argv + argc}); });
}
