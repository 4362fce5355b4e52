// Where the ranks run: what each finds out about itself, and what follows for the group.
#pragma once

#include <sched.h>

#include <span>

#include "plait/plugin.h"
#include "plugins/shm/copy.h"
#include "plugins/shm/tree.h"

namespace plait::shm {

struct Placement {
  cpu_set_t cpus;
  Locality locality;
};

// The calling thread's. Its locality is left unknown where that would not change the tree.
Placement OwnPlacement(const plait_setup& setup);

// Puts this rank's part of the segment on its NUMA node, and tells the core how many processors
// the rank has to itself. Comes before any rank uses the segment.
void Settle(std::span<const Placement> placements, int rank, Bytes own_area);

}  // namespace plait::shm
