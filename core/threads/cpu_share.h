// How much of the host's processors this process can count on. Thread-safe.
#pragma once

#include <cstdint>
#include <utility>

#include "core/os/clock.h"
#include "core/os/cpu_quota.h"
#include "plait/mutex.hpp"

namespace plait::core {

class CpuShare {
 public:
  explicit CpuShare(CpuQuota quota = CpuQuota(), bool (*are_queueing)() = ThreadsAreQueueing)
      : quota_(std::move(quota)), are_queueing_(are_queueing) {}

  // The process's own. The first call reads its cgroups.
  static CpuShare& Get();

  // A group has `ranks` on this host, which leaves this one `processors`. The least share holds,
  // since the ranks that a subgroup leaves out are still there.
  void Note(int ranks, double processors, bool contested);
  // That share, within the quota. Infinite if nothing is known.
  double processors() const;
  // The same for the application's pool. If no other rank may run on the calling thread's
  // processors, the pool may have more than those: OpenMP binds each of its threads to one.
  double processors_for_pool() const;
  // Whether a thread that spins would take time from one that has work.
  bool IsShort(Time now);

 private:
  const CpuQuota quota_;
  bool (*const are_queueing_)();
  mutable Mutex mutex_;
  double processors_ PLAIT_GUARDED_BY(mutex_) = quota_.processors();
  double processors_for_pool_ PLAIT_GUARDED_BY(mutex_) = quota_.processors();
  Time next_look_ PLAIT_GUARDED_BY(mutex_){};
  Time throttled_until_ PLAIT_GUARDED_BY(mutex_){};
  uint64_t times_throttled_ PLAIT_GUARDED_BY(mutex_) = quota_.TimesThrottled();
  int looks_with_a_queue_ PLAIT_GUARDED_BY(mutex_) = 0;
};

}  // namespace plait::core
