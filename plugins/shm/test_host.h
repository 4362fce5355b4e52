// Plays the core and the operating system, for tests that run shm's real protocols with all ranks
// in one process. It stands in for attach.cc, placement.cc and peer_memory.cc.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/operation/traits.h"
#include "core/transport/shm_extension.h"
#include "plugins/shm/copy.h"
#include "plugins/shm/tree.h"

namespace plait::shm {

// At most one lives at a time.
class TestHost {
 public:
  explicit TestHost(std::vector<Locality> of_ranks);
  TestHost(const TestHost&) = delete;
  TestHost& operator=(const TestHost&) = delete;
  ~TestHost();

  int ranks() const { return static_cast<int>(localities.size()); }

  const std::vector<Locality> localities;
  const Bytes segment;
  Bytes heap;  // Buffers in here are as from plait_alloc.
  std::map<std::string, uint64_t> options{
      {"inline_bytes", 8192}, {"lane_bytes", 0}, {"threads", 0},  {"steer_lines", 0},
      {"prefetch_lines", 0},  {"cma", 0},        {"cma_bytes", 1}};
  uint32_t threads = 1;  // They take turns.
  plait_reduce_kernel (*reduce_kernel)(plait_type type, plait_reduction reduction) = nullptr;
  decltype(ShmHost::wide_kernel) wide_kernel = nullptr;
  std::function<void()> on_complete = [] {};
  std::function<void(int rank)> on_cross_memory_read;
};

struct Task : plait_task {
  explicit Task(const plait_task& task) : plait_task(task) {
    element_bytes = core::kTypes[type].bytes;
    if (scale == 0) scale = 1;
    scratch = space.data();
  }

  alignas(16) std::array<char, PLAIT_TASK_SCRATCH_BYTES> space;
  mutable plait_status status = PLAIT_PENDING;
  mutable int blamed = -1;
};

// One rank's transport.
class TestRank {
 public:
  explicit TestRank(int rank);
  TestRank(const TestRank&) = delete;
  TestRank& operator=(const TestRank&) = delete;
  ~TestRank();

  int rank() const { return rank_; }
  void Post(const plait_task& task);
  bool Progress();
  // Whether it may now sleep.
  bool Arm();
  void Abort();

 private:
  int rank_;
  plait_transport* transport_ = nullptr;
};

}  // namespace plait::shm
