#include "tools/plait/bench/timing.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>

namespace plait::bench {
namespace {

// The ranks of one host share this clock.
double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void SpinUntil(double time) {
  while (Now() < time) {
  }
}

}  // namespace

Timer::Timer(Library& library, const Settings& settings) : library_(library), settings_(settings) {
  if (settings.distance) distance_.emplace(library);
  if (!settings.cold) return;
  // A large server's cache is in slices, of which one core fills only its own.
  const int64_t bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), 32 << 20, 128 << 20);
  sweep_.resize(bytes / sizeof(uint64_t));
  library_.Max(0);
  const double start = Now();
  EmptyCaches();
  sweep_seconds_ = library_.Max(Now() - start);
}

Measurement Timer::Measure(Workload& workload) {
  const bool singly = settings_.cold || settings_.late_microseconds > 0;
  int calls = 1;
  while (!singly && calls < (1 << 24) &&
         BackToBack(workload, calls, false) < settings_.batch_milliseconds * 1e-3) {
    calls *= 2;
  }
  std::vector<Measurement> batches(settings_.batches);
  double before = distance_ ? distance_->Measure() : 0;
  for (Measurement& batch : batches) {
    if (singly) {
      batch.seconds = OneAtATime(workload);
    } else {
      // Subtracting a batch of rewrites alone charges the call for the misses that it causes them.
      batch.seconds = BackToBack(workload, calls, false) / calls;
      if (!library_.on_device()) batch.seconds -= BackToBack(workload, calls, true) / calls;
    }
    // Noise can exceed a call that does nothing, as in a group of one.
    batch.seconds = std::max(batch.seconds, 1e-9);
    const double after = distance_ ? distance_->Measure() : 0;
    batch.distance_nanoseconds = (before + after) / 2;
    before = after;
  }
  std::ranges::sort(batches, {}, &Measurement::seconds);
  return batches[batches.size() / 2];
}

// The slowest rank's time for them all. On a device, calls follow each other on a stream.
double Timer::BackToBack(Workload& workload, int calls, bool only_rewrite) {
  const bool rewrites = !library_.on_device();
  library_.Run(PLAIT_BARRIER, nullptr, nullptr, 0, 0);
  library_.Finish();
  const double start = Now();
  for (int call = 0; call < calls; ++call) {
    // In this order, the last call's misses do not fall into the next batch.
    if (!only_rewrite) workload.Call();
    if (rewrites) workload.Rewrite();
  }
  library_.Finish();
  return library_.Max(Now() - start);
}

// The median time from the last rank's arrival until all have returned. The ranks meet by the
// clock, since a barrier would bring the library back into the caches.
double Timer::OneAtATime(Workload& workload) {
  std::array<double, 5> seconds{};
  for (double& each : seconds) {
    const double start = Now();
    workload.Rewrite();
    const double preparation = library_.Max(Now() - start) + sweep_seconds_;
    double arrival = library_.Max(Now()) + 2 * preparation + 100e-6;
    late_rank_ = (late_rank_ + 1) % library_.size();
    if (late_rank_ == library_.rank()) arrival += settings_.late_microseconds * 1e-6;
    EmptyCaches();
    workload.Rewrite();
    SpinUntil(arrival);
    const double arrived = Now();
    workload.Call();
    const double returned = Now();
    each = library_.Max(returned);
    each -= library_.Max(arrived);
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

void Timer::EmptyCaches() {
  constexpr size_t kWordsInLine = 64 / sizeof(uint64_t);
  for (size_t i = 0; i < sweep_.size(); i += kWordsInLine) ++sweep_[i];
}

}  // namespace plait::bench
