#include "plugins/shm/machine.h"

#include <hwloc.h>
#include <hwloc/glibc-sched.h>

namespace plait::shm {

Machine::Machine() {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return;
  topology_.reset(topology, hwloc_topology_destroy);
  // Read the least. NUMA nodes are always kept, but without groups each would span its package.
  hwloc_topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_type_filter(topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
  for (const hwloc_obj_type_t type : {HWLOC_OBJ_PACKAGE, HWLOC_OBJ_L3CACHE}) {
    hwloc_topology_set_type_filter(topology, type, HWLOC_TYPE_FILTER_KEEP_ALL);
  }
  // Ranks in different cgroups must number alike. And by default, hwloc moves this thread to every
  // core in turn.
  constexpr auto kFlags =
      HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING;
  if (hwloc_topology_set_flags(topology, kFlags) != 0 || hwloc_topology_load(topology) != 0) {
    topology_.reset();
  }
}

Locality Machine::LocalityOf(const cpu_set_t& cpus) const {
  const std::unique_ptr<hwloc_bitmap_s, void (*)(hwloc_bitmap_t)> set(hwloc_bitmap_alloc(),
                                                                      hwloc_bitmap_free);
  if (!topology_ || !set) return {};
  hwloc_cpuset_from_glibc_sched_affinity(topology_.get(), set.get(), &cpus, sizeof(cpus));
  // A processor may have more nodes, of HBM or CXL memory. Its nearest comes first.
  const auto around = [&](hwloc_obj_type_t type) {
    const auto* const first =
        hwloc_get_next_obj_covering_cpuset_by_type(topology_.get(), set.get(), type, nullptr);
    const bool has_all = first != nullptr && hwloc_bitmap_isincluded(set.get(), first->cpuset) != 0;
    return has_all ? static_cast<int>(first->logical_index) : -1;
  };
  return {around(HWLOC_OBJ_PACKAGE), around(HWLOC_OBJ_NUMANODE), around(HWLOC_OBJ_L3CACHE)};
}

// A container may forbid this. Each page then lies where it was first touched.
void Machine::Prefer(int numa_node, Bytes memory) const {
  const auto* const node = hwloc_get_obj_by_type(topology_.get(), HWLOC_OBJ_NUMANODE, numa_node);
  hwloc_set_area_membind(topology_.get(), memory.data(), memory.size(), node->nodeset,
                         HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET);
}

}  // namespace plait::shm
