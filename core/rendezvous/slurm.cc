#include "core/rendezvous/slurm.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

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

// A line of the file is "HOSTS[*COUNT] [# COMMENT]".
std::optional<std::string> FirstInHostfile() {
  std::ifstream file(Environment("SLURM_HOSTFILE").value_or(""));
  for (std::string line; std::getline(file, line);) {
    const std::string_view hosts = Trim(std::string_view(line).substr(0, line.find_first_of("*#")));
    if (!hosts.empty()) return std::string(hosts);
  }
  return std::nullopt;
}

// "gpu[07-09,12]-ib,login" begins with "gpu07-ib".
std::string FirstInList(std::string_view list) {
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

}  // namespace

bool IsSlurmTask() {
  const std::optional<std::string> step = Environment("SLURM_STEP_ID");
  if (!step) return Environment("SLURM_STEP_NUM_TASKS") || Environment("SLURM_STEP_NODELIST");
  // The batch and interactive steps have the highest numbers, which may be printed as negative.
  const int64_t number = ParseInteger(*step).value_or(-1);
  return number >= 0 && number < INT32_MAX && !IsInInteractiveShell();
}

std::string SlurmJobId() {
  return Cat(Environment("SLURM_JOB_ID").value_or(""), ".",
             Environment("SLURM_STEP_ID").value_or(""));
}

bool HasArbitrarySlurmLayout() {
  return Environment("SLURM_DISTRIBUTION").value_or("").starts_with("arbitrary");
}

std::optional<std::string> FirstSlurmHost(bool use_step) {
  std::optional<std::string> list = use_step ? Environment("SLURM_STEP_NODELIST") : std::nullopt;
  if (list && HasArbitrarySlurmLayout()) list = FirstInHostfile().value_or(*list);
  if (!list) list = Environment("SLURM_JOB_NODELIST");
  return list ? std::optional(FirstInList(*list)) : std::nullopt;
}

}  // namespace plait::core
