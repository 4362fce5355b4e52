#include "testing/conformance/runner/supervisor_pool.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <set>

#include "testing/conformance/runner/secrets.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"

namespace plait::conformance {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kLoopback = "127.0.0.1";
// How long after a test's own deadline a supervisor's result may come.
constexpr auto kResultGrace = 30s;

void ForwardToStderr(int /*stream*/, std::string_view data) {
  std::fwrite(data.data(), 1, data.size(), stderr);
}

bool KeyArrives(const Store& store, const std::string& key, Clock::duration timeout) {
  const auto ms = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  const plait_status status = plait_store_wait(store.get(), key.c_str(), std::max<int64_t>(ms, 1));
  if (status != PLAIT_ERROR_TIMEOUT) Check(status);
  return status == PLAIT_OK;
}

}  // namespace

SupervisorPool::SupervisorPool(int size)
    : size_(size), host_(kLoopback), root_(Store::Serve("tcp://127.0.0.1:0")) {
  while (std::ssize(supervisors_) < size) StartSupervisor();
}

SupervisorPool::SupervisorPool(const tools::Launched& job)
    : size_(job.size), host_(job.store_host), root_(Store::Serve(job.store_url)) {
  StartSupervisor();
}

void SupervisorPool::StartSupervisor() {
  supervisors_.emplace_back(
      tools::Launch{{tools::OwnPath(), kSupervisorMode, root_.url(),
                     std::to_string(supervisors_.size()), std::to_string(size_)}});
}

// A child that has not ended by then is killed, and its rank dies with it.
// NOLINTNEXTLINE(bugprone-exception-escape): an empty assignment can always be encoded.
SupervisorPool::~SupervisorPool() {
  const std::string key = AssignmentPrefix(assignments_) + "/" + kAssignmentKey;
  const std::string end = Encode(Assignment{});
  plait_store_set(root_.get(), key.c_str(), end.data(), end.size());
  // Keeps the store open until the other hosts' supervisors have left.
  const Clock::time_point deadline = Clock::now() + 5s;
  for (int slot = static_cast<int>(supervisors_.size()); slot < size_ && Clock::now() < deadline;
       ++slot) {
    plait_store_wait(root_.get(), RankKey(kLeftKey, slot).c_str(), 2000);
  }
  for (tools::Child& supervisor : supervisors_) {
    for (int tries = 0; tries < 10 && !supervisor.status(); ++tries)
      supervisor.Await(100, ForwardToStderr);
  }
}

std::vector<Host> SupervisorPool::AwaitSupervisors(std::chrono::seconds timeout) {
  const Clock::time_point deadline = Clock::now() + timeout;
  std::vector<Host> hosts;
  std::map<std::string, size_t> numbers;
  std::vector<std::string> missing;
  for (int slot = 0; slot < size_; ++slot) {
    if (!KeyArrives(root_, RankKey(kArrivalKey, slot), deadline - Clock::now())) {
      missing.push_back(std::to_string(slot));
      continue;
    }
    const auto arrival = Decode<Arrival>(root_.Get(RankKey(kArrivalKey, slot)).value_or(""));
    if (arrival.size != size_) {
      throw tools::CannotRun("rank " + std::to_string(slot) + " says that the job has " +
                             std::to_string(arrival.size) + " processes, but rank 0 says " +
                             std::to_string(size_));
    }
    const size_t host = numbers.emplace(arrival.identity, hosts.size()).first->second;
    if (host == hosts.size()) hosts.push_back({arrival.host_name, arrival.hardware});
    hosts[host].slots.push_back(slot);
    hosts_.push_back(host);
  }
  inventories_.resize(hosts.size());
  if (missing.empty()) return hosts;
  throw tools::CannotRun("after " + std::to_string(timeout.count()) +
                         " s, these ranks of the job have not arrived at " + root_.url() + ": " +
                         tools::Listing(missing));
}

Description SupervisorPool::Describe(Assignment assignment, const std::vector<Host>& hosts) {
  assignment.test = kDescribeTest;
  for (const Host& host : hosts) {
    const Result result = Run(assignment, {.slots = {host.slots.front()}}).front();
    const std::string where = hosts.size() > 1 ? "on " + host.name + ", " : "";
    if (result.problem == kFailed) throw tools::CannotRun(where + result.output);
    if (result.problem.empty()) continue;
    throw BackendCrashed(where + "the process that opened the backend " + result.problem + "\n" +
                         result.output);
  }
  for (int host = 0; host < std::ssize(hosts); ++host) {
    descriptions_.push_back(Decode<Description>(
        root_.Prefix(AssignmentPrefix(host)).Get(kDescriptionKey).value_or("")));
  }
  Description fewest = *std::ranges::min_element(descriptions_, {}, &Description::device_count);
  // Hosts may have different builds.
  std::set<std::string> hashes;
  for (const Description& each : descriptions_) hashes.insert(each.sha256);
  fewest.sha256 = tools::Listing({hashes.begin(), hashes.end()});
  const Secrets secrets(assignment.options);
  for (std::string* text : {&fewest.version, &fewest.path, &fewest.devices}) {
    *text = secrets.Hide(*text);
  }
  return fewest;
}

std::vector<Result> SupervisorPool::Run(Assignment assignment, const Placement& placement) {
  assignment.slots = placement.slots;
  assignment.first_host = placement.spans_hosts ? host_ : kLoopback;
  for (const int slot : assignment.slots) {
    if (descriptions_.empty()) break;
    assignment.backend_name = descriptions_[hosts_[slot]].name;
    assignment.plugin_paths.push_back(descriptions_[hosts_[slot]].path);
  }
  Store store = root_.Prefix(AssignmentPrefix(assignments_++));
  store.Set(kAssignmentKey, Encode(assignment));
  std::vector<Result> results(assignment.slots.size());
  for (int rank = 0; rank < std::ssize(results); ++rank) {
    results[rank] = AwaitResult(store, assignment, rank);
    Inventory& inventory = inventories_[hosts_[assignment.slots[rank]]];
    inventory.libraries.merge(results[rank].new_inventory.libraries);
    inventory.variables.merge(results[rank].new_inventory.variables);
  }
  return results;
}

Result SupervisorPool::AwaitResult(Store& store, const Assignment& assignment, int rank) {
  const int slot = assignment.slots[rank];
  const std::string name = "supervisor " + std::to_string(slot);
  const auto timeout = std::chrono::seconds(assignment.timeout_seconds) + kResultGrace;
  Clock::time_point deadline = Clock::now() + timeout;
  std::optional<std::string> progress;
  while (!KeyArrives(store, RankKey(kResultKey, rank), 1s)) {
    if (const auto latest = store.Get(RankKey(kProgressKey, rank)); latest != progress) {
      progress = latest;
      deadline = Clock::now() + timeout;
    }
    if (Clock::now() > deadline) throw std::runtime_error(name + " has died, or is cut off");
    if (slot >= std::ssize(supervisors_)) continue;
    supervisors_[slot].Update(ForwardToStderr);
    if (const std::optional<int> ended = supervisors_[slot].status()) {
      throw std::runtime_error(name + " " + tools::DescribeStatus(*ended));
    }
  }
  return Decode<Result>(store.Get(RankKey(kResultKey, rank)).value_or(""));
}

}  // namespace plait::conformance
