// For tests: drives the real algorithms for many ranks in one thread, over a simulated transport
// that buffers nothing and counts what it moves.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/executor/team.h"

namespace plait::core {

// The most that any rank, or any host, needed. What shm would carry is not counted.
struct Cost {
  int rounds = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_into_host = 0;
  uint64_t scratch_bytes = 0;
};

// Runs an operation for each rank, and throws unless all end well. With `hosts`, a label for each
// rank, the backend has two levels.
Cost Simulate(std::span<const plait_op> ops, const Tuning& tuning, std::span<const int> hosts = {});

// The same, but gives each rank's error, or "success" or "stuck". No rank hears of another's error.
std::vector<std::string> SimulateOutcomes(std::span<const plait_op> ops, const Tuning& tuning,
                                          std::span<const int> hosts);

// As Simulate, on a simulated device, with the operations' host buffers standing for its memory.
Cost SimulateOnDevice(std::span<const plait_op> ops, const Tuning& tuning);

}  // namespace plait::core
