// How far apart the first and last ranks' cores are. A virtual machine's host changes that at will.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "tools/plait/bench/benchmark.h"

namespace plait::bench {

// Memory that all ranks map, filled with zeros. All ranks call this. Throws if they cannot share.
std::shared_ptr<void> MapOnAllRanks(Library& library, uint64_t bytes);

class Distance {
 public:
  explicit Distance(Library& library);

  // The nanoseconds that a cache line takes one way, or 0 with one rank. All ranks call this.
  double Measure();

 private:
  void Bounce(int round_trips);

  Library& library_;
  std::shared_ptr<std::atomic<uint64_t>> line_;
  uint64_t count_ = 0;
};

}  // namespace plait::bench
