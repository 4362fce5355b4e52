// This host's packages, NUMA nodes and level-3 caches, from hwloc.
#pragma once

#include <sched.h>

#include <memory>

#include "plugins/shm/copy.h"
#include "plugins/shm/tree.h"

struct hwloc_topology;

namespace plait::shm {

class Machine {
 public:
  // Takes milliseconds. If the kernel does not describe the machine, every locality is unknown.
  Machine();

  // Of a thread that may run on any of `cpus`.
  Locality LocalityOf(const cpu_set_t& cpus) const;
  // Asks that pages of `memory` come from that NUMA node, whichever process touches them first.
  void Prefer(int numa_node, Bytes memory) const;

 private:
  std::shared_ptr<hwloc_topology> topology_;
};

}  // namespace plait::shm
