// Backends with one realistic bug each, for testing the suite. Each is shm with a change at one of
// the points below. FAULT, in the environment, chooses it.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "plait/plugin.h"

struct plait_transport {
  plait_transport* inner;
  int rank;
  int size;
  int tasks = 0;  // How many are pending in shm.
};

namespace plait::faults {

inline const plait_host* host;
inline const plait_plugin* shm;
// In the first group that this process opened.
inline int world_rank = -1;

// What shm gets in place of the core's task.
struct Job : plait_task {
  uint64_t bytes() const { return count * element_bytes; }
  std::byte* out() const { return static_cast<std::byte*>(output); }
  // Completes the core's task now. shm still gets the job, unless it is dropped.
  void HandBack(const plait_outcome* outcome = nullptr);

  const plait_task* given;  // Null once it is handed back.
  plait_transport* group;
  bool dropped = false;
  std::vector<uint64_t> words{};
  alignas(16) std::array<char, PLAIT_TASK_SCRATCH_BYTES> space{};
};

struct Fault {
  std::string_view name;
  void (*before)(Job& job) = nullptr;
  void (*after)(Job& job, plait_outcome& outcome) = nullptr;  // Of a job that succeeded.
  plait_reduce_kernel (*kernel)(plait_type type, plait_reduction reduction) = nullptr;  // Or null.
  void (*table)(plait_plugin& plugin) = nullptr;
};

std::span<const Fault> ArithmeticFaults();
std::span<const Fault> CollectiveFaults();
std::span<const Fault> CornerFaults();
std::span<const Fault> P2pFaults();
std::span<const Fault> LifeCycleFaults();
std::span<const Fault> AgeFaults();
std::span<const Fault> ProcessFaults();

// The plugin's default functions, for faults that wrap them.
plait_status Open(const plait_setup* setup, plait_transport** transport);
void Post(plait_transport* self, const plait_task* const* tasks, uint64_t count);

}  // namespace plait::faults
