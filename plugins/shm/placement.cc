#include "plugins/shm/placement.h"

#include <unistd.h>

#include <algorithm>

#include "plugins/shm/machine.h"
#include "plugins/shm/system.h"

namespace plait::shm {
namespace {

// Never destroyed, since a group may outlive static objects.
const Machine& ThisMachine() {
  static const auto* const machine = new Machine;
  return *machine;
}

}  // namespace

Placement OwnPlacement(const plait_setup& setup) {
  Placement own{};
  sched_getaffinity(0, sizeof(own.cpus), &own.cpus);
  const bool is_bound = CPU_COUNT(&own.cpus) < sysconf(_SC_NPROCESSORS_ONLN);
  if (is_bound && setup.size > 2 && setup.option_number(&setup, "topology") != 0) {
    own.locality = ThisMachine().LocalityOf(own.cpus);
  }
  return own;
}

void Settle(std::span<const Placement> placements, int rank, Bytes own_area) {
  const Placement& own = placements[rank];
  if (own.locality.numa_node >= 0) ThisMachine().Prefer(own.locality.numa_node, own_area);

  // The ranks that may run on any of this one's processors divide all of theirs evenly.
  cpu_set_t all = own.cpus;
  int rivals = 0;
  for (const Placement& other : placements) {
    cpu_set_t common;
    CPU_AND(&common, &own.cpus, &other.cpus);
    if (CPU_COUNT(&common) == 0) continue;
    CPU_OR(&all, &all, &other.cpus);
    ++rivals;
  }
  if (rivals == 0) return;  // The machine has more processors than a cpu_set_t holds.
  const double share = std::min<double>(CPU_COUNT(&own.cpus), 1.0 * CPU_COUNT(&all) / rivals);
  shm_host->note_share(static_cast<int>(placements.size()), share, rivals > 1);
}

}  // namespace plait::shm
