#include "tools/plait/bench/comparison.h"

#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <iomanip>
#include <set>
#include <sstream>

#include "plait/plait.h"
#include "tools/plait/bench/plot.h"
#include "tools/support/arguments.h"
#include "tools/support/child.h"
#include "tools/support/report.h"

namespace plait::tools {
namespace {

struct Timing {
  std::string operation;
  uint64_t bytes = 0;
  double microseconds = 0;
  double algorithm_bandwidth = 0;
  double bus_bandwidth = 0;
};

struct BackendRun {
  std::string backend;
  std::vector<Timing> timings{};
  std::string errors{};  // Its standard error, which names its devices or its failure.
  int exit_code = 0;
};

// Other lines are the heading, or a plugin's own.
void TakeLine(std::string line, const Comparison& comparison, BackendRun& run) {
  std::ranges::replace(line, ',', ' ');
  std::istringstream fields(line);
  Timing timing;
  if (!(fields >> timing.operation >> timing.bytes >> timing.microseconds >>
        timing.algorithm_bandwidth >> timing.bus_bandwidth)) {
    return;
  }
  run.timings.push_back(timing);
  std::string name = Printable(run.backend);
  if (comparison.csv && name.find_first_of(",\"\n") != std::string::npos) {
    name = (std::ostringstream() << std::quoted(name, '"', '"')).str();
  }
  std::printf(comparison.csv ? "%s,%" PRIu64 ",%.3f,%.6f,%.6f,%s\n"
                             : "%-15s %12" PRIu64 " %14.3f %12.3f %12.3f  %s\n",
              Printable(timing.operation).c_str(), timing.bytes, timing.microseconds,
              timing.algorithm_bandwidth, timing.bus_bandwidth, name.c_str());
  std::fflush(stdout);
}

BackendRun Measure(const std::string& backend, const Comparison& comparison) {
  Launch launch{{OwnPath(), "bench", "--csv"}};
  launch.arguments.insert(launch.arguments.end(), comparison.flags.begin(), comparison.flags.end());
  launch.arguments.insert(launch.arguments.end(), {"--", backend});
  Child child(launch);
  BackendRun run{backend};
  std::string output;
  while (!child.status()) {
    child.Await(100, [&](int stream, std::string_view data) {
      (stream == STDOUT_FILENO ? output : run.errors) += data;
    });
    for (size_t end = 0; (end = output.find('\n')) != std::string::npos; output.erase(0, end + 1)) {
      TakeLine(output.substr(0, end), comparison, run);
    }
  }
  run.exit_code = ExitCode(*child.status());
  if (run.exit_code > kExitCannotRun) {
    run.errors += "plait: " + backend + " " + DescribeStatus(*child.status()) + "\n";
    run.exit_code = kExitFailed;
  }
  std::fputs(Printable(run.errors).c_str(), stderr);
  return run;
}

std::vector<Series> SeriesOf(const std::vector<BackendRun>& runs, const std::string& operation,
                             double Timing::* figure) {
  std::vector<Series> all;
  for (const BackendRun& run : runs) {
    Series& series = all.emplace_back(Series{run.backend});
    for (const Timing& timing : run.timings) {
      if (timing.operation == operation) series.by_bytes[timing.bytes] = timing.*figure;
    }
  }
  return all;
}

std::string TimingTable(const std::vector<Series>& all) {
  std::ostringstream table;
  std::set<uint64_t> sizes;
  table << "<table class='numbers'><tr><th>Microseconds a call";
  for (const Series& series : all) {
    table << "<td><b>" << Markup(series.name) << "</b>";
    for (const auto& [bytes, value] : series.by_bytes) sizes.insert(bytes);
  }
  table << std::fixed << std::setprecision(2);
  for (const uint64_t bytes : sizes) {
    table << "\n<tr><th>" << SizeText(bytes);
    for (const Series& series : all) {
      table << "<td>";
      if (series.by_bytes.contains(bytes)) table << series.by_bytes.at(bytes);
    }
  }
  return table.str() + "\n</table>\n";
}

std::string ComparisonPage(const Comparison& comparison, const std::vector<BackendRun>& runs) {
  std::string flags;
  for (const std::string& flag : comparison.flags) flags.append(ShellWord(flag)).append(" ");
  std::ostringstream body;
  body << FactTable({{"Plait", plait_version()},
                     {"Date", TimeNow()},
                     {"Hardware", DescribeMachine()},
                     {"Ranks", std::to_string(comparison.ranks)},
                     {"Flags", flags},
                     {"Method",
                      "The median, over several batches, of the slowest rank's mean. "
                      "Results are checked before and after."}});
  std::vector<std::string> operations;
  for (const BackendRun& run : runs) {
    if (run.exit_code != 0 || !run.errors.empty()) {
      body << (run.exit_code != 0 ? "<h3 class='failed'>Failed: " : "<h3>") << Markup(run.backend)
           << "</h3><pre>" << Markup(run.errors) << "</pre>\n";
    }
    for (const Timing& timing : run.timings) {
      if (std::ranges::count(operations, timing.operation) == 0) {
        operations.push_back(timing.operation);
      }
    }
  }
  for (const std::string& operation : operations) {
    const std::vector<Series> times = SeriesOf(runs, operation, &Timing::microseconds);
    body << "<h2>" << Markup(operation) << "</h2>\n"
         << Plot("Latency, in microseconds; lower is better", times)
         << Plot("Bus bandwidth, in GB/s; higher is better",
                 SeriesOf(runs, operation, &Timing::bus_bandwidth))
         << TimingTable(times);
  }
  return Page("Plait benchmark", body.str());
}

}  // namespace

int Compare(const Comparison& comparison) {
  const bool reports = comparison.prints && !comparison.report.empty();
  if (reports && CheckReportPath(comparison.report) != ".html") {
    throw CannotRun("--report is \"" + comparison.report + "\"; end its name in .html");
  }
  if (comparison.prints) {
    std::printf(comparison.csv ? "%s,%s,%s,%s,%s,%s\n" : "%-15s %12s %14s %12s %12s  %s\n", "op",
                "bytes", "microseconds", "algbw_GBps", "busbw_GBps", "backend");
    std::fflush(stdout);
  }
  std::vector<BackendRun> runs;
  for (const std::string& backend : comparison.backends) {
    runs.push_back(Measure(backend, comparison));
  }
  if (reports) WriteReport(comparison.report, ComparisonPage(comparison, runs));
  return std::ranges::max(runs, {}, &BackendRun::exit_code).exit_code;
}

}  // namespace plait::tools
