// For tools/race, under `plait run`: the time to create a subgroup, as a row of `plait bench
// --csv`.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <numeric>
#include <vector>

#include "plait/plait.hpp"

namespace {

double SubgroupMilliseconds(const plait::Group& world) {
  std::vector<int32_t> all(world.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<double> times(101);
  // The groups are kept, since destroying one sends messages that would be timed with the next.
  std::vector<plait::Group> groups;
  for (double& time : times) {
    world.Barrier();
    const auto start = std::chrono::steady_clock::now();
    groups.push_back(world.Subgroup(all));
    time =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  world.Run(plait::Allreduce(times.data(), times.data(), times.size(), PLAIT_MAX));
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main() try {
  const auto world = plait::Group::Create({.backend = "shm"});
  const double milliseconds = SubgroupMilliseconds(world);
  if (world.rank() == 0) std::printf("subgroup,0,%.3f\n", milliseconds);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
