#include "core/topology/topology.h"

#include <dlfcn.h>

#include <cstdlib>

#include <gtest/gtest.h>

#include "core/topology/machine.h"

namespace plait::core {
namespace {

using Level = Topology::Level;
using Lists = std::vector<std::vector<int>>;

// In the notation of `lstopo --input`.
Machine Synthetic(const char* description) {
  setenv("HWLOC_SYNTHETIC", description, 1);
  Machine machine;
  unsetenv("HWLOC_SYNTHETIC");
  return machine;
}

// One host, whose rank i may run on the processors in `bindings[i]`.
Topology Bound(const Machine& machine, const Lists& bindings) {
  std::vector<Locality> localities;
  for (const std::vector<int>& binding : bindings) {
    cpu_set_t cpus{};
    for (const int cpu : binding) CPU_SET(cpu, &cpus);
    localities.push_back(machine.LocalityOf(cpus));
  }
  return {std::vector<int>(bindings.size()), 0, localities};
}

TEST(Topology, NumbersHostsByTheirFirstRank) {
  const Topology topology(std::vector{7, 3, 7, 7}, 2);
  EXPECT_EQ(topology.RankLists(Level::kHost), (Lists{{0, 2, 3}, {1}}));
  EXPECT_EQ(topology.RankLists(Level::kL3Cache), topology.RankLists(Level::kHost));
  EXPECT_EQ(topology.local_rank(), 1);
  EXPECT_EQ(topology.smallest(), 1);
}

TEST(Topology, KeepsApartTheLikeNumberedNodesOfTwoHosts) {
  const Topology topology(std::vector{0, 1, 0, 1}, 0, {{0, 0}, {0, 0}, {1, 1}, {0, 0}});
  EXPECT_EQ(topology.RankLists(Level::kNumaNode), (Lists{{0}, {1, 3}, {2}}));
}

TEST(Machine, HasCachesWithinNodes) {
  const Topology topology =
      Bound(Synthetic("pack:2 [numa] l3:2 core:2 pu:2"), {{0}, {8}, {2, 3}, {4}, {15}, {11}});
  EXPECT_EQ(topology.RankLists(Level::kHost), (Lists{{0, 1, 2, 3, 4, 5}}));
  EXPECT_EQ(topology.RankLists(Level::kNumaNode), (Lists{{0, 2, 3}, {1, 4, 5}}));
  EXPECT_EQ(topology.RankLists(Level::kL3Cache), (Lists{{0, 2}, {1, 5}, {3}, {4}}));
}

TEST(Machine, SplitsACacheThatSpansNodes) {
  const Topology topology =
      Bound(Synthetic("pack:1 l3:1 group:2 [numa] pu:2"), {{0}, {1}, {2}, {3}});
  EXPECT_EQ(topology.RankLists(Level::kL3Cache), (Lists{{0, 1}, {2, 3}}));
}

TEST(Machine, GoesByTheKernelsNumbersForProcessors) {
  const Topology topology =
      Bound(Synthetic("pack:2 [numa] pu:2(indexes=0,2,1,3)"), {{0}, {1}, {2}, {3}});
  EXPECT_EQ(topology.RankLists(Level::kNumaNode), (Lists{{0, 2}, {1, 3}}));
}

TEST(Machine, TakesTheNearestOfAProcessorsNodes) {
  const Topology topology =
      Bound(Synthetic("[numa] pack:2 [numa] [numa] pu:2"), {{0}, {1}, {2}, {3}});
  EXPECT_EQ(topology.RankLists(Level::kNumaNode), (Lists{{0, 1}, {2, 3}}));
}

TEST(Machine, DoesNotPlaceARankThatMayRunOnSeveral) {
  const Topology topology =
      Bound(Synthetic("pack:2 [numa] l3:2 pu:2"), {{0}, {1, 2}, {0, 7}, {3, 4}});
  EXPECT_EQ(topology.RankLists(Level::kNumaNode), (Lists{{0, 1}, {2, 3}}));
  EXPECT_EQ(topology.RankLists(Level::kL3Cache), (Lists{{0}, {1}, {2, 3}}));
}

TEST(Machine, ReadsThisHostAndLeavesNoHwlocLoaded) {
  cpu_set_t before{};
  cpu_set_t after{};
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  sched_getaffinity(0, sizeof(before), &before);
  EXPECT_GE(Machine().LocalityOf(one).numa_node, 0);
  sched_getaffinity(0, sizeof(after), &after);
  EXPECT_TRUE(CPU_EQUAL(&before, &after));
  EXPECT_EQ(dlopen("libhwloc.so.15", RTLD_LAZY | RTLD_NOLOAD), nullptr);
}

}  // namespace
}  // namespace plait::core
