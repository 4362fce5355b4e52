// The chaos run: trials in which a job shrinks, or heals, through faults at random moments. No
// trial may hang, crash, split, give a wrong result, name the wrong cause or leave anything behind.
#include <sys/wait.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <sstream>

#include <gflags/gflags.h>

#include "testing/chaos/driver.h"
#include "tools/support/child.h"

DEFINE_string(backend, "shm", "The backend's name or path.");
DEFINE_int32(trials, 1000, "How many trials to run in which the job shrinks.");
DEFINE_int32(healing_trials, 0, "How many to run in which it also admits newcomers.");
DEFINE_uint64(seed, 1, "The seed of each kind's first trial. Each later one has the next.");
DEFINE_int32(patience_ms, 1000,
             "The deadline in trials that need one. Raise it on a busy machine.");
DEFINE_string(hosts, "", "The process ids of hosts to spread the ranks over, with commas between.");
DEFINE_int32(limit_ms, 0, "Fail if any survivor takes longer than this to name a death.");

namespace plait::chaos {
namespace {

std::vector<std::string> Hosts() {
  std::vector<std::string> hosts;
  std::istringstream list(FLAGS_hosts);
  for (std::string host; std::getline(list, host, ',');) hosts.push_back(host);
  return hosts;
}

// Each host has a /dev/shm of its own.
int64_t SharedMemoryFiles() {
  int64_t files = 0;
  for (const std::string& host : FLAGS_hosts.empty() ? std::vector<std::string>{"self"} : Hosts()) {
    files +=
        std::distance(std::filesystem::directory_iterator("/proc/" + host + "/root/dev/shm"), {});
  }
  return files;
}

// Returns how many failed. `flags` select one trial of this kind.
int RunTrials(decltype(RunHealingTrial) run, int count, const char* flags, Findings& findings) {
  const Settings settings{FLAGS_backend, Hosts(), std::chrono::milliseconds(FLAGS_patience_ms)};
  int failed = 0;
  for (uint64_t seed = FLAGS_seed; seed < FLAGS_seed + count; ++seed) {
    const auto files = SharedMemoryFiles();
    std::string problems = run(settings, seed, findings);
    if (waitpid(-1, nullptr, WNOHANG) >= 0) problems += " A process was left behind.";
    if (SharedMemoryFiles() > files) problems += " A file was left in /dev/shm.";
    if (problems.empty()) continue;
    ++failed;
    std::printf("The trial with %s --seed=%s failed.%s\n", flags, std::to_string(seed).c_str(),
                problems.c_str());
  }
  return failed;
}

int Main() {
  tools::AdoptOrphans();
  Findings findings;
  int failed =
      RunTrials(RunShrinkingTrial, FLAGS_trials, "--trials=1 --healing_trials=0", findings);
  failed +=
      RunTrials(RunHealingTrial, FLAGS_healing_trials, "--trials=0 --healing_trials=1", findings);
  for (const auto& [event, times] : findings.events) std::printf("%7d %s\n", times, event.c_str());
  std::vector<double>& delays_ms = findings.delays_ms;
  std::ranges::sort(delays_ms);
  const bool slow = FLAGS_limit_ms != 0 && !delays_ms.empty() && delays_ms.back() > FLAGS_limit_ms;
  if (!delays_ms.empty()) {
    std::printf(
        "From SIGKILL to a survivor's error, %zu times: median %.0f ms, 99%% %.0f ms, most %.0f "
        "ms%s\n",
        delays_ms.size(), delays_ms[delays_ms.size() / 2], delays_ms[delays_ms.size() * 99 / 100],
        delays_ms.back(), slow ? ", which is over the limit" : "");
  }
  std::printf("%d passed, %d failed\n", FLAGS_trials + FLAGS_healing_trials - failed, failed);
  return failed != 0 || slow ? 1 : 0;
}

}  // namespace
}  // namespace plait::chaos

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  return plait::chaos::Main();
}
