#include "testing/conformance/runner/crew.h"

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
constexpr auto kResultPatience = 30s;

void PassOn(int /*stream*/, std::string_view data) {
  std::fwrite(data.data(), 1, data.size(), stderr);
}

bool Came(const Store& store, const std::string& key, Clock::duration patience) {
  const auto ms = std::chrono::ceil<std::chrono::milliseconds>(patience).count();
  const plait_status status = plait_store_wait(store.get(), key.c_str(), std::max<int64_t>(ms, 1));
  if (status != PLAIT_ERROR_TIMEOUT) Check(status);
  return status == PLAIT_OK;
}

}  // namespace

Crew::Crew(int size) : size_(size), host_(kLoopback), root_(Store::Serve("tcp://127.0.0.1:0")) {
  while (std::ssize(supervisors_) < size) StartSupervisor();
}

Crew::Crew(const tools::Launched& job)
    : size_(job.size), host_(job.store_host), root_(Store::Serve(job.store_url)) {
  StartSupervisor();
}

void Crew::StartSupervisor() {
  supervisors_.emplace_back(
      tools::Launch{{tools::OwnPath(), kSupervisorMode, root_.url(),
                     std::to_string(supervisors_.size()), std::to_string(size_)}});
}

// A child that has not ended by then is killed, and its rank dies with it.
// NOLINTNEXTLINE(bugprone-exception-escape): an empty order can always be encoded.
Crew::~Crew() {
  const std::string key = OrderPrefix(orders_) + "/" + kOrderKey;
  const std::string end = Encode(Order{});
  plait_store_set(root_.get(), key.c_str(), end.data(), end.size());
  // The store must outlast the others' last look at it.
  const Clock::time_point deadline = Clock::now() + 5s;
  for (int seat = static_cast<int>(supervisors_.size()); seat < size_ && Clock::now() < deadline;
       ++seat) {
    plait_store_wait(root_.get(), RankKey(kLeftKey, seat).c_str(), 2000);
  }
  for (tools::Child& supervisor : supervisors_) {
    for (int tries = 0; tries < 10 && !supervisor.status(); ++tries) supervisor.Await(100, PassOn);
  }
}

std::vector<Host> Crew::Muster(std::chrono::seconds patience) {
  const Clock::time_point deadline = Clock::now() + patience;
  std::vector<Host> hosts;
  std::map<std::string, size_t> numbers;
  std::vector<std::string> missing;
  for (int seat = 0; seat < size_; ++seat) {
    if (!Came(root_, RankKey(kArrivalKey, seat), deadline - Clock::now())) {
      missing.push_back(std::to_string(seat));
      continue;
    }
    const auto arrival = Decode<Arrival>(root_.Get(RankKey(kArrivalKey, seat)).value_or(""));
    if (arrival.size != size_) {
      throw tools::CannotRun("rank " + std::to_string(seat) + " says that the job has " +
                             std::to_string(arrival.size) + " processes, but rank 0 says " +
                             std::to_string(size_));
    }
    const size_t host = numbers.emplace(arrival.identity, hosts.size()).first->second;
    if (host == hosts.size()) hosts.push_back({arrival.host_name, arrival.hardware});
    hosts[host].seats.push_back(seat);
    hosts_.push_back(host);
  }
  inventories_.resize(hosts.size());
  if (missing.empty()) return hosts;
  throw tools::CannotRun("after " + std::to_string(patience.count()) +
                         " s, these ranks of the job have not arrived at " + root_.url() + ": " +
                         tools::Listing(missing));
}

Description Crew::Describe(Order order, const std::vector<Host>& hosts) {
  order.test = kDescribeTest;
  for (const Host& host : hosts) {
    const Result result = Run(order, {.seats = {host.seats.front()}}).front();
    const std::string where = hosts.size() > 1 ? "on " + host.name + ", " : "";
    if (result.problem == kFailed) throw tools::CannotRun(where + result.output);
    if (result.problem.empty()) continue;
    throw Broken(where + "the process that opened the backend " + result.problem + "\n" +
                 result.output);
  }
  for (int host = 0; host < std::ssize(hosts); ++host) {
    descriptions_.push_back(
        Decode<Description>(root_.Prefix(OrderPrefix(host)).Get(kDescriptionKey).value_or("")));
  }
  Description fewest = *std::ranges::min_element(descriptions_, {}, &Description::device_count);
  // Hosts may have different builds.
  std::set<std::string> hashes;
  for (const Description& each : descriptions_) hashes.insert(each.sha256);
  fewest.sha256 = tools::Listing({hashes.begin(), hashes.end()});
  const Secrets secrets(order.options);
  for (std::string* text : {&fewest.version, &fewest.path, &fewest.devices}) {
    *text = secrets.Hide(*text);
  }
  return fewest;
}

std::vector<Result> Crew::Run(Order order, const Placement& placement) {
  order.seats = placement.seats;
  order.first_host = placement.spans_hosts ? host_ : kLoopback;
  for (const int seat : order.seats) {
    if (descriptions_.empty()) break;
    order.backend_name = descriptions_[hosts_[seat]].name;
    order.plugin_paths.push_back(descriptions_[hosts_[seat]].path);
  }
  Store store = root_.Prefix(OrderPrefix(orders_++));
  store.Set(kOrderKey, Encode(order));
  std::vector<Result> results(order.seats.size());
  for (int rank = 0; rank < std::ssize(results); ++rank) {
    results[rank] = AwaitResult(store, order, rank);
    Inventory& inventory = inventories_[hosts_[order.seats[rank]]];
    inventory.libraries.merge(results[rank].news.libraries);
    inventory.variables.merge(results[rank].news.variables);
  }
  return results;
}

Result Crew::AwaitResult(Store& store, const Order& order, int rank) {
  const int seat = order.seats[rank];
  const std::string name = "supervisor " + std::to_string(seat);
  const auto patience = std::chrono::seconds(order.timeout_seconds) + kResultPatience;
  Clock::time_point deadline = Clock::now() + patience;
  std::optional<std::string> progress;
  while (!Came(store, RankKey(kResultKey, rank), 1s)) {
    if (const auto latest = store.Get(RankKey(kProgressKey, rank)); latest != progress) {
      progress = latest;
      deadline = Clock::now() + patience;
    }
    if (Clock::now() > deadline) throw std::runtime_error(name + " has died, or is cut off");
    if (seat >= std::ssize(supervisors_)) continue;
    supervisors_[seat].Update(PassOn);
    if (const std::optional<int> ended = supervisors_[seat].status()) {
      throw std::runtime_error(name + " " + tools::DescribeStatus(*ended));
    }
  }
  return Decode<Result>(store.Get(RankKey(kResultKey, rank)).value_or(""));
}

}  // namespace plait::conformance
