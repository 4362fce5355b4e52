// The ways to time a call: back to back, or one at a time after a delay or with empty caches.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tools/plait/bench/benchmark.h"
#include "tools/plait/bench/distance.h"

namespace plait::bench {

class Workload {
 public:
  virtual ~Workload() = default;
  // Stores to the call's sources, as the compute before a real call does. An unchanged source would
  // stay in its readers' caches.
  virtual void Rewrite() = 0;
  virtual void Call() = 0;
};

struct Measurement {
  double seconds = 0;
  double distance_nanoseconds = 0;  // Around the batch that `seconds` is from, if asked for.
};

// All ranks make the same calls on it.
class Timer {
 public:
  Timer(Library& library, const Settings& settings);

  // The median batch.
  Measurement Measure(Workload& workload);

 private:
  double BackToBack(Workload& workload, int calls, bool only_rewrite);
  double OneAtATime(Workload& workload);
  void EmptyCaches();

  Library& library_;
  const Settings& settings_;
  std::optional<Distance> distance_;
  std::vector<uint64_t> sweep_;  // As large as the last-level cache.
  double sweep_seconds_ = 0;
  int late_rank_ = 0;
};

}  // namespace plait::bench
