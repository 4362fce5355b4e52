#include "tools/plait/trace/trace.h"

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>

#include <gflags/gflags.h>

#include "tools/plait/subcommands.h"
#include "tools/support/arguments.h"

DEFINE_string(timeline, "", "Also write a timeline that Perfetto opens into this file.");

namespace plait::tools {
namespace {

namespace fs = std::filesystem;

std::vector<trace::Dump> ReadDumps(const std::string& directory) {
  if (!fs::is_directory(directory)) {
    throw CannotRun("\"" + directory + "\" is not a directory; name the job's PLAIT_TRACE_DIR");
  }
  std::vector<trace::Dump> dumps;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(directory), {})) {
    // A rank that died while writing leaves a part, which may still be of use.
    const bool only_copy =
        path.extension() == ".json" ||
        (path.extension() == ".part" && !fs::exists(fs::path(path).replace_extension(".json")));
    if (!path.filename().string().starts_with("plait-") || !only_copy) continue;
    try {
      std::ifstream file;
      if (fs::is_regular_file(path)) file.open(path);  // Opening a pipe would wait for its writer.
      if (!file.is_open()) throw std::runtime_error("it cannot be read");
      dumps.push_back(trace::ParseDump(std::string(std::istreambuf_iterator(file), {})));
    } catch (const std::runtime_error& error) {
      std::printf("%s\n", Printable("Skipped " + path.string() + ": " + error.what()).c_str());
    }
  }
  if (dumps.empty()) {
    throw CannotRun("\"" + directory +
                    "\" has no dumps; run the job with PLAIT_TRACE_DIR set to it");
  }
  return dumps;
}

}  // namespace

int Trace(Arguments arguments) {
  const std::vector<trace::Dump> dumps = ReadDumps(
      ParseArguments(arguments,
                     {.synopsis = "plait trace DIRECTORY [--timeline=FILE]",
                      .description = "Says where a job's ranks parted, from the dumps in its "
                                     "PLAIT_TRACE_DIR.",
                      .flags = {"timeline"},
                      .fewest_operands = 1,
                      .most_operands = 1})
          .front());
  std::fputs(Printable(trace::Diagnose(dumps)).c_str(), stdout);
  if (!FLAGS_timeline.empty() &&
      !(std::ofstream(FLAGS_timeline) << trace::Timeline(dumps) << std::flush)) {
    throw CannotRun("cannot write \"" + FLAGS_timeline + "\"");
  }
  return 0;
}

}  // namespace plait::tools
