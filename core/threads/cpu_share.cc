#include "core/threads/cpu_share.h"

#include <algorithm>

#include "core/os/per_process.h"
#include "core/settings/settings.h"

namespace plait::core {

CpuShare& CpuShare::Get() {
  struct Own {
    CpuShare share = CpuShare();
  };
  return PerProcess<Own>().share;
}

void CpuShare::Note(int ranks, double processors, bool contested) {
  const MutexLock lock(mutex_);
  processors_for_pool_ = std::min(processors_for_pool_, quota_.processors() / ranks);
  if (contested) processors_for_pool_ = std::min(processors_for_pool_, processors);
  processors_ = std::min({processors_, processors, processors_for_pool_});
}

double CpuShare::processors() const {
  const MutexLock lock(mutex_);
  return processors_;
}

double CpuShare::processors_for_pool() const {
  const MutexLock lock(mutex_);
  return processors_for_pool_;
}

bool CpuShare::IsShort(Time now) {
  const MutexLock lock(mutex_);
  if (processors_ < 1) return true;
  if (now >= next_look_) {
    next_look_ = now + kHostLoadInterval;
    const uint64_t times = quota_.TimesThrottled();
    if (times > times_throttled_) throttled_until_ = now + kThrottledMemory;
    times_throttled_ = std::max(times, times_throttled_);
    looks_with_a_queue_ = are_queueing_() ? std::min(looks_with_a_queue_ + 1, 2) : 0;
  }
  // One look may catch a thread that has only just woken.
  return now < throttled_until_ || looks_with_a_queue_ == 2;
}

}  // namespace plait::core
