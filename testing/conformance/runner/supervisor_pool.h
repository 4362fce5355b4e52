// The coordinator's view of its supervisors, which are either its own children or the processes of
// a launcher's job. Each has a number, its slot, and runs one rank of a test at a time.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "plait/plait.hpp"
#include "testing/conformance/runner/placement.h"
#include "testing/conformance/runner/protocol.h"
#include "tools/support/child.h"
#include "tools/support/launched.h"

namespace plait::conformance {

// The backend crashed or hung before any test.
struct BackendCrashed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class SupervisorPool {
 public:
  explicit SupervisorPool(int size);
  // For rank 0 of a launcher's job, whose other processes are supervisors already.
  explicit SupervisorPool(const tools::Launched& job);
  SupervisorPool(const SupervisorPool&) = delete;
  SupervisorPool& operator=(const SupervisorPool&) = delete;
  ~SupervisorPool();

  // Waits for every supervisor. Throws if some never arrive.
  std::vector<Host> AwaitSupervisors(std::chrono::seconds timeout);
  // Must come before any test. Throws if the backend cannot run on one of the hosts.
  // Describes the host with the fewest devices.
  Description Describe(Assignment assignment, const std::vector<Host>& hosts);
  // Returns each rank's result. Throws if a supervisor is lost.
  std::vector<Result> Run(Assignment assignment, const Placement& placement);
  // For each host, over all of its ranks so far.
  const std::vector<Inventory>& inventories() const { return inventories_; }

 private:
  void StartSupervisor();
  Result AwaitResult(Store& store, const Assignment& assignment, int rank);

  int size_;
  std::string host_;  // This host's name, as the other hosts reach it.
  Store root_;
  std::deque<tools::Child> supervisors_;
  int assignments_ = 0;
  std::vector<size_t> hosts_;  // The index of each slot's host.
  // By host.
  std::vector<Description> descriptions_;
  std::vector<Inventory> inventories_;
};

}  // namespace plait::conformance
