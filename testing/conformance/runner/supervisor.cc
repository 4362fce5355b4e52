// Starts one rank for each assignment, and reports how it ended. Never loads the plugin.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>

#include "plait/plait.hpp"
#include "testing/conformance/runner/call_log.h"
#include "testing/conformance/runner/inventory.h"
#include "testing/conformance/runner/protocol.h"
#include "tools/support/arguments.h"
#include "tools/support/child.h"
#include "tools/support/launched.h"
#include "tools/support/report.h"

namespace plait::conformance {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How long a rank may go on after another has failed, to report what it saw.
constexpr auto kBystanderGrace = 1s;
// How often progress moves the deadline.
constexpr auto kRenewalPeriod = 250ms;
constexpr size_t kMostOutput = 16384;
// Output is cut only after its secrets are hidden, since half a secret would not be recognized.
constexpr size_t kMostRawOutput = 16 * kMostOutput;

std::string DescribeExit(int status, const std::string& verdict, bool gave_a_reason) {
  if (verdict == kFinished && status == 0) return "";
  if (verdict == kDying && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) return "";
  if (status == 0) return "exited before the end of the test";
  return tools::ExitCode(status) == 1 && gave_a_reason ? kFailed : tools::DescribeStatus(status);
}

// Tells the other ranks when this one has stopped, and resumes it when they ask. It signals
// only a stopped rank: SIGCONT cancels the stop that a leak checker or a debugger is waiting for.
void RelayStops(const tools::Child& child, Store& store, int rank, bool& stopped) {
  siginfo_t event{};
  if (waitid(P_PID, child.pid(), &event, WSTOPPED | WNOHANG) == 0 && event.si_pid != 0) {
    stopped = true;
    store.Set(RankKey(kStoppedKey, rank), "");
  }
  if (stopped && store.Get(RankKey(kResumeKey, rank))) {
    stopped = false;
    child.Signal(SIGCONT);
  }
}

Result Supervise(tools::Launch launch, const Assignment& assignment, Store& store, int rank) {
  Result result{};
  const CallLog calls(launch);
  tools::Child child(launch);
  const std::chrono::milliseconds timeout = std::chrono::seconds(assignment.timeout_seconds);
  Clock::time_point deadline = Clock::now() + timeout;
  // A rank that fails later than this was probably waiting for one that hangs.
  Clock::time_point halfway = deadline - timeout / 2;
  Clock::time_point next_look = Clock::now() + 20ms;
  Clock::time_point next_renewal = Clock::now();
  uint64_t progress = 0;
  bool stopped = false;
  while (!child.status() && Clock::now() < deadline) {
    child.Await(20, [&](int /*stream*/, std::string_view data) {
      result.output += data.substr(0, kMostRawOutput - result.output.size());
    });
    if (child.status() || Clock::now() < next_look) continue;
    next_look = Clock::now() + 20ms;
    RelayStops(child, store, rank, stopped);
    if (!result.bystander && Clock::now() >= next_renewal && calls.Progress() != progress) {
      progress = calls.Progress();
      store.Set(RankKey(kProgressKey, rank), std::to_string(progress));
      next_renewal = Clock::now() + kRenewalPeriod;
      deadline = next_renewal + timeout;
      halfway = deadline - timeout / 2;
    }
    if (!result.bystander && Clock::now() < halfway && store.Get(kFailedKey)) {
      result.bystander = true;
      deadline = std::min(deadline, Clock::now() + kBystanderGrace);
    }
  }
  if (const auto failure = store.Get(RankKey(kFailureKey, rank))) {
    result.failure = Decode<FirstFailure>(*failure);
  }
  if (const std::optional<int> status = child.status()) {
    result.problem = DescribeExit(*status, store.Get(RankKey(kVerdictKey, rank)).value_or(""),
                                  result.failure.number != 0 || assignment.test == kDescribeTest);
    result.signal = WIFSIGNALED(*status) ? WTERMSIG(*status) : 0;
    result.bystander = false;
  } else {
    result.hung = !result.bystander;
    result.problem = result.bystander
                         ? "was still running, and was ended"
                         : "hung for " + std::to_string(assignment.timeout_seconds) + " s";
  }
  if (!result.problem.empty() && result.problem != kFailed) result.problem += calls.Describe();
  result.call = calls.LastDrawnCall();
  if (!result.problem.empty()) {
    result.broken_requirement = store.Get(RankKey(kBrokenKey, rank)).value_or("");
  }
  result.skipped = store.Get(RankKey(kSkipKey, rank)).value_or("");
  const Secrets secrets(assignment.options);
  result.output = secrets.Hide(std::move(result.output)).substr(0, kMostOutput);
  const std::optional<std::string> inventory = store.Get(RankKey(kInventoryKey, rank));
  result.new_inventory = UnreportedInventory(
      inventory ? Decode<Inventory>(*inventory) : Inventory(), assignment.backend_name, secrets);
  return result;
}

// A script that runs the suite twice may find the last run's store still open.
Store OpenThisRunsStore(const std::string& url, int slot) {
  for (;; std::this_thread::sleep_for(20ms)) {
    try {
      Store root = Store::Open(url);
      if (!root.Get(RankKey(kLeftKey, slot))) return root;
    } catch (const Error& error) {
      if (error.status() != PLAIT_ERROR_PEER_LOST) throw;
    }
  }
}

void Arrive(Store& root, int slot, int slots) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  if (root.Add("claims " + std::to_string(slot), 1) != 1) {
    throw tools::CannotRun("two processes of the job claim rank " + std::to_string(slot));
  }
  root.Set(RankKey(kArrivalKey, slot),
           Encode(Arrival{tools::HostIdentity(), name.data(), tools::DescribeMachine(), slots}));
}

}  // namespace

int SupervisorMain(const std::string& url, int slot, int slots) {
  tools::AdoptOrphans();
  Store root = OpenThisRunsStore(url, slot);
  Arrive(root, slot, slots);
  for (int number = 0;; ++number) {
    Store store = root.Prefix(AssignmentPrefix(number));
    store.Wait(kAssignmentKey, std::chrono::milliseconds::max());
    const auto assignment = Decode<Assignment>(store.Get(kAssignmentKey).value_or(""));
    // Orphans are killed only now, since the last test may have needed them to outlive their rank.
    tools::KillOrphans();
    if (assignment.test.empty()) {
      // The store may close before it answers.
      plait_store_set(root.get(), RankKey(kLeftKey, slot).c_str(), "", 0);
      return 0;
    }
    const int rank =
        static_cast<int>(std::ranges::find(assignment.slots, slot) - assignment.slots.begin());
    if (rank == std::ssize(assignment.slots)) continue;
    const Result result =
        Supervise({{tools::OwnPath(), kRankMode, url, std::to_string(rank), std::to_string(number)},
                   {{"PLAIT_CONFORM_TEST", assignment.test}}},
                  assignment, store, rank);
    if (!result.problem.empty()) store.Set(kFailedKey, "");
    store.Set(RankKey(kResultKey, rank), Encode(result));
  }
}

}  // namespace plait::conformance
