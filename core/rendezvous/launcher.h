// What torchrun, Open MPI, MPICH, Slurm and `plait run` say in a rank's environment. Launchers
// nest, and each leaves the outer ones' variables in place, so the innermost must be found.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/net/address.h"

namespace plait::core {

struct Place {
  int rank;
  int size;
};

enum class HostCount : uint8_t { kUnknown, kOne, kSeveral };

// One rank, and what its launcher says about its job.
struct Launch {
  Place place;
  bool from_environment = false;  // Or else the program gave the rank and size.
  std::string job_id{};           // Empty if no launcher gives one.
  HostCount hosts = HostCount::kUnknown;
};

// A program that gives its own ranks may join processes that no one launcher started.
inline bool IsAnotherJob(const Launch& a, const Launch& b) {
  return a.job_id != b.job_id &&
         ((!a.job_id.empty() && !b.job_id.empty()) || (a.from_environment && b.from_environment));
}

constexpr int kMaxRanks = 65536;

// `rank_name` and `size_name` say where the two came from.
void CheckPlace(int64_t rank, int64_t size, const char* rank_name, const char* size_name);

// From the innermost launcher. Throws if there is none, or if it is unclear which one that is.
Launch LaunchFromEnvironment();
// For a program that gives its own rank and size. Only a launcher that agrees is used.
Launch LaunchAt(Place place);

// This process's rank among those of its host.
std::optional<int> LocalRankFromEnvironment();
// False in Slurm's batch scripts and shells, which have a rank's variables but no other ranks.
bool StartedByLauncher();

// The host of rank 0, if the environment names it.
std::optional<std::string> MasterHost();
// Where rank 0 serves the store, for env://.
HostPort StoreFromEnvironment(const Launch& launch);

}  // namespace plait::core
