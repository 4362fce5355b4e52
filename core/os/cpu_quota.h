// The limits that this process's cgroups, of version 1 or 2, put on its processor time.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace plait::core {

class CpuQuota {
 public:
  // `root` is for tests: the directory that has proc/ and sys/.
  explicit CpuQuota(const std::string& root = "");

  // How many processors the tightest quota pays for. Infinite if there is none.
  double processors() const { return processors_; }
  // How often the kernel has stopped those cgroups for having used up a quota. Allocates nothing.
  uint64_t TimesThrottled() const;

 private:
  void AddGroup(const std::string& directory);

  double processors_ = std::numeric_limits<double>::infinity();
  std::vector<std::string> statistics_;  // The cpu.stat of each cgroup that has a quota.
};

// Whether more threads can run than this machine has processors, just now. Allocates nothing.
bool ThreadsAreQueueing();

}  // namespace plait::core
