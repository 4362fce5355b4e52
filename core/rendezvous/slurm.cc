#include "core/rendezvous/slurm.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/os/descriptor.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

// `srun --pty` gives a terminal to its task 0 alone. Steps that start from there inherit the
// variable, but not the terminal.
bool IsInInteractiveShell() {
  if (!Environment("SLURM_PTY_PORT") || Environment("SLURM_PROCID") != "0") return false;
  const std::optional<std::string> task = Environment("SLURM_TASK_PID");
  if (!task) return Environment("SLURM_STEP_ID") == "0";
  return task != Cat(getpid()) &&
         Descriptor([] { return open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
}

}  // namespace

bool IsSlurmTask() {
  const std::optional<std::string> step = Environment("SLURM_STEP_ID");
  if (!step) return Environment("SLURM_STEP_NUM_TASKS") || Environment("SLURM_STEP_NODELIST");
  // The batch and interactive steps have the highest numbers, which may be printed as negative.
  const int64_t number = ParseInteger(*step).value_or(-1);
  return number >= 0 && number < INT32_MAX && !IsInInteractiveShell();
}

std::string FirstSlurmHost(std::string_view list) {
  std::string host;
  bool bracketed = false;
  bool skipping = false;
  for (const char c : list) {
    if (c == '[' || c == ']') {
      bracketed = c == '[';
      skipping = false;
    } else if (!bracketed && c == ',') {
      break;
    } else if (bracketed && (c == ',' || c == '-')) {
      skipping = true;
    } else if (!skipping) {
      host += c;
    }
  }
  return host;
}

}  // namespace plait::core
