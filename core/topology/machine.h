// The NUMA node and level-3 cache of each of this host's processors, from hwloc.
#pragma once

#include <sched.h>

#include <map>

#include "core/topology/topology.h"

namespace plait::core {

class Machine {
 public:
  // Takes milliseconds. Without hwloc 2.5 or later, it knows no processors.
  Machine();

  // Of a thread that may run on any of `cpus`.
  Locality LocalityOf(const cpu_set_t& cpus) const;

 private:
  std::map<int, Locality> by_cpu_;
};

// The calling thread's. Only the first call in a process reads the machine.
Locality OwnLocality();

}  // namespace plait::core
