// Runs ranks in turn on a simulated machine, and counts the cache lines that move between its
// cores.
//
// It sees shm's atomics, its copies and the reduction kernels. The caches are infinite. A line
// moves when a core touches one that it does not hold and that another wrote. It crosses if the
// writer is on another NUMA node and no core under the same level-3 cache holds it, as on AMD's
// processors.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "plugins/shm/test_host.h"

namespace plait::shm {

struct Traffic {
  std::vector<uint64_t> moved;  // To each rank.
  uint64_t crossed = 0;
  std::array<uint64_t, 2> into_package{};  // Of those, the ones from the other package.
};

class SimulatedJob {
 public:
  explicit SimulatedJob(std::vector<Locality> localities);
  ~SimulatedJob();

  // Opens the ranks, with the options that `host` has by then, and runs a task on each. False if
  // they get stuck.
  bool Run(std::deque<Task>& tasks);
  // From now on. A line that was written before this counts as every core's.
  void StartCounting();
  Traffic TakeTraffic();

  TestHost host;

 private:
  std::deque<TestRank> ranks_;
};

}  // namespace plait::shm
