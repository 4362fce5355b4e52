// For tools/race, under `plait run`: the time to make a subgroup, and how much an allreduce of
// each given size adds to a rank's peak memory.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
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

double PeakResidentKiB() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  double kib = 0;
  status >> kib;
  return kib;
}

}  // namespace

int main(int argc, char** argv) try {
  const auto world = plait::Group::Create({.backend = "shm"});
  const auto report = [&](const char* what, uint64_t bytes, double value) {
    if (world.rank() == 0) std::printf("%s,%lu,%.3f\n", what, bytes, value);
  };
  if (argc == 1) report("subgroup", 0, SubgroupMilliseconds(world));
  for (int i = 1; i < argc; ++i) {
    const uint64_t bytes = std::stoull(argv[i]);
    std::vector<float> data(bytes / sizeof(float), 1);
    const double before = PeakResidentKiB();
    world.Run(plait::Allreduce(data.data(), data.data(), data.size()));
    if (std::ranges::count(data, world.size()) != std::ssize(data)) return 1;
    report("staging", bytes, PeakResidentKiB() - before);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
