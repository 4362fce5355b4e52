#include <gflags/gflags.h>

#include "tools/plait/subcommands.h"
#include "tools/support/arguments.h"
#include "tools/support/job.h"

DEFINE_string(n, "", "The number of ranks.");
DEFINE_bool(keep_going, false,
            "Let the other ranks go on when one fails, and succeed if any does.");
DEFINE_bool(pin, false, "Pin each rank to a processor, in turn.");

namespace plait::tools {

int Run(Arguments arguments) {
  const std::vector<std::string> command = ParseArguments(
      arguments,
      {.synopsis = "plait run -n N [--keep-going] [--pin] -- PROGRAM [ARGUMENTS]",
       .description =
           "Starts N copies of a program with RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR,\n"
           "MASTER_PORT and PLAIT_JOB_SECRET set. Exits as the first rank to fail does.",
       .flags = {"n", "keep_going", "pin"},
       .fewest_operands = 1,
       .most_operands = SIZE_MAX,
       .operands_end_flags = true});
  return RunJob({.ranks = ParseRankCount("n", FLAGS_n),
                 .command = command,
                 .keep_going = FLAGS_keep_going,
                 .pin = FLAGS_pin});
}

}  // namespace plait::tools
