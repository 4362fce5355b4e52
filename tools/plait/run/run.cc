#include <charconv>
#include <string>

#include <gflags/gflags.h>

#include "tools/plait/subcommands.h"
#include "tools/support/arguments.h"
#include "tools/support/job.h"

DEFINE_string(n, "", "The number of ranks.");
DEFINE_string(restart, "0",
              "Replace a rank that fails, up to this many times in all, while the others run on.");
DEFINE_bool(keep_going, false,
            "Let the other ranks go on when one fails, and succeed if any does.");
DEFINE_bool(pin, false, "Pin each rank to a processor, in turn.");

namespace plait::tools {
namespace {

int ParseRestarts(const std::string& text) {
  const std::string digits = Fold(text);
  int count = -1;
  const char* const end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, count).ptr == end && count >= 0) return count;
  throw CannotRun("--restart has \"" + text +
                  "\"; give how many ranks may be replaced, such as 10");
}

}  // namespace

int Run(Arguments arguments) {
  const std::vector<std::string> command = ParseArguments(
      arguments,
      {.synopsis = "plait run -n N [--restart=N] [--keep-going] [--pin] -- PROGRAM [ARGUMENTS]",
       .description =
           "Starts N copies of a program with RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR,\n"
           "MASTER_PORT, PLAIT_JOB_SECRET and PLAIT_RESTART_COUNT set. Exits as the first rank\n"
           "does that fails and is not replaced.",
       .flags = {"n", "restart", "keep_going", "pin"},
       .fewest_operands = 1,
       .most_operands = SIZE_MAX,
       .operands_end_flags = true});
  return RunJob({.ranks = ParseRankCount("n", FLAGS_n),
                 .command = command,
                 .keep_going = FLAGS_keep_going,
                 .pin = FLAGS_pin,
                 .restarts = ParseRestarts(FLAGS_restart)});
}

}  // namespace plait::tools
