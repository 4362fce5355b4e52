// hwloc is opened for one query and closed again, and is never linked. So Plait runs without it,
// and a library that comes later, such as Open MPI, gets its own libhwloc.so.15 and not this one.
#include "core/topology/machine.h"

#include <dlfcn.h>
#include <hwloc.h>

#include <memory>
#include <optional>

namespace plait::core {

#define HWLOC(name) reinterpret_cast<decltype(&hwloc_##name)>(dlsym(library.get(), "hwloc_" #name))

Machine::Machine() {
  const std::unique_ptr<void, int (*)(void*)> library(dlopen("libhwloc.so.15", RTLD_LAZY), dlclose);
  hwloc_topology_t topology = nullptr;
  if (!library || HWLOC(topology_init)(&topology) != 0) return;
  const std::shared_ptr<hwloc_topology> owner(topology, HWLOC(topology_destroy));
  // Read the least. NUMA nodes are always kept, but without groups each would span the machine.
  HWLOC(topology_set_all_types_filter)(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  HWLOC(topology_set_type_filter)(topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
  HWLOC(topology_set_type_filter)(topology, HWLOC_OBJ_L3CACHE, HWLOC_TYPE_FILTER_KEEP_ALL);
  // Ranks in different cgroups must number alike. And by default, hwloc moves this thread to every
  // core in turn.
  constexpr auto kFlags =
      HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING;
  if (HWLOC(topology_set_flags)(topology, kFlags) != 0 || HWLOC(topology_load)(topology) != 0)
    return;

  const auto next_cpu = HWLOC(bitmap_next);
  const auto number = [&](hwloc_obj_type_t type, int Locality::* field) {
    const int depth = HWLOC(get_type_depth)(topology, type);
    for (auto* at = HWLOC(get_obj_by_depth)(topology, depth, 0); at != nullptr;
         at = at->next_cousin) {
      for (int cpu = next_cpu(at->cpuset, -1); cpu >= 0; cpu = next_cpu(at->cpuset, cpu)) {
        // A processor may have more nodes, of HBM or CXL memory. Its nearest comes first.
        if (by_cpu_[cpu].*field < 0) by_cpu_[cpu].*field = static_cast<int>(at->logical_index);
      }
    }
  };
  number(HWLOC_OBJ_NUMANODE, &Locality::numa_node);
  number(HWLOC_OBJ_L3CACHE, &Locality::l3_cache);
}

#undef HWLOC

Locality Machine::LocalityOf(const cpu_set_t& cpus) const {
  std::optional<Locality> shared;
  for (const auto& [cpu, locality] : by_cpu_) {
    if (!CPU_ISSET(cpu, &cpus)) continue;
    if (!shared) shared = locality;
    if (shared->numa_node != locality.numa_node) shared->numa_node = -1;
    if (shared->l3_cache != locality.l3_cache) shared->l3_cache = -1;
  }
  return shared.value_or(Locality());
}

Locality OwnLocality() {
  static const auto* const machine = new Machine;
  cpu_set_t cpus{};
  sched_getaffinity(0, sizeof(cpus), &cpus);
  return machine->LocalityOf(cpus);
}

}  // namespace plait::core
