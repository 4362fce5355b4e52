// The coordinator's supervisors: its own children, or the processes of a launcher's job.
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
struct Broken : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Crew {
 public:
  explicit Crew(int size);
  // On rank 0 of the job, whose other processes are supervisors already.
  explicit Crew(const tools::Launched& job);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  // Waits for every supervisor. Throws if some never arrive.
  std::vector<Host> Muster(std::chrono::seconds patience);
  // Must come before any test. Throws if the backend cannot run on one of the hosts.
  // Describes the host with the fewest devices.
  Description Describe(Order order, const std::vector<Host>& hosts);
  // Returns each rank's result. Throws if a supervisor is lost.
  std::vector<Result> Run(Order order, const Placement& placement);
  // For each host, over all of its ranks so far.
  const std::vector<Inventory>& inventories() const { return inventories_; }

 private:
  void StartSupervisor();
  Result AwaitResult(Store& store, const Order& order, int rank);

  int size_;
  std::string host_;  // This one, to the other hosts.
  Store root_;
  std::deque<tools::Child> supervisors_;
  int orders_ = 0;
  std::vector<size_t> hosts_;  // Each supervisor's.
  // By host.
  std::vector<Description> descriptions_;
  std::vector<Inventory> inventories_;
};

}  // namespace plait::conformance
