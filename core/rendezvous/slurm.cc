#include "core/rendezvous/slurm.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "core/os/ancestry.h"
#include "core/os/descriptor.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

// Such as `bash -l`, with no script or command to run.
bool IsInteractiveShell(const std::vector<std::string>& words) {
  if (words.empty() || !words.front().ends_with("sh")) return false;
  return std::ranges::count(words, "-i") != 0 ||
         std::all_of(words.begin() + 1, words.end(),
                     [](const std::string& word) { return word.starts_with('-'); });
}

// `srun --pty` gives a terminal to its task 0 alone. Steps that start from there inherit the
// variable, but not the terminal.
bool IsInInteractiveShell() {
  if (!Environment("SLURM_PTY_PORT") || Environment("SLURM_PROCID") != "0") return false;
  const std::optional<std::string> task = Environment("SLURM_TASK_PID");
  if (!task) return Environment("SLURM_STEP_ID") == "0";
  // A wrapper script runs in every task, as the program itself would.
  return task != Cat(getpid()) &&
         std::ranges::any_of(ReadAncestry("cmdline"), IsInteractiveShell) &&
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
