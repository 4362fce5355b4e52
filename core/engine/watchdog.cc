// The thread that watches a group whose kernels block their streams, for what no request covers:
// a launch that blocks with the group's lock held, the replay of a graph, and another rank's abort.
// It never launches anything itself, so it cannot be stuck too.
#include <algorithm>
#include <functional>

#include "core/abi/guard.h"
#include "core/engine/engine.h"
#include "core/engine/failure_policy.h"
#include "core/progress/background.h"

namespace plait::core {

void Engine::WatchOver(const Request& request) {
  device_timeout_ms_.store(request.timeout_ms, std::memory_order_relaxed);
  if (is_watched_ || !devices_.blocks_streams()) return;
  Background::Require();  // It tells when the exit begins.
  // The membership outlives the thread, which Close stops.
  watchdog_.Start(
      "plait-watchdog",
      [this, &membership = *membership_, launch = LaunchSeen()]() mutable -> Clock::duration {
        if (Background::exiting()) return kWatchdogTick;
        if (!mutex_.try_lock()) {
          Guard([&] { WatchLaunch(membership, launch); });
          return kPollInterval;
        }
        LightLock lock(mutex_, std::adopt_lock);
        bool changed = false;
        Guard([&] {
          mutex_.AssertHeld();
          changed = phase_ == Phase::kOpen && (WatchRequests() || WatchReplays() || WatchAborts());
        });
        lock.unlock();
        if (changed) sleepers.Wake();
        return kWatchdogTick;
      });
  is_watched_ = true;
}

// The analysis is off because this runs without the group's lock, and uses only what is
// thread-safe.
void Engine::WatchLaunch(Membership& membership, LaunchSeen& seen)
    PLAIT_THREAD_SAFETY(no_thread_safety_analysis) {
  const Time now = Clock::now();
  const uint64_t visits = devices_.queues().visits();
  if (visits != seen.visits) seen = {visits, now};
  if (visits % 2 == 0) return;
  const Stall stall{"a launch on its device", group_.rank, seen.since, device_timeout_ms_};
  const std::optional<Cause> cause =
      membership.Read([&](const EventLog& log) { return FindStallCause(log, stall, now); });
  if (!cause) return;
  devices_.failure_callback().Run(cause->status, cause->message);
  devices_.abort_barrier().Pass(cause->status, cause->message, AbortScope::kReplays);
  const MutexLock lock(abort_mutex_);
  if (!device_abort_cause_) device_abort_cause_ = cause;
  devices_.queues().Abort();
}

// The background thread may be stuck in another group's launch, behind a kernel of this group's.
bool Engine::WatchRequests() {
  const Time now = Clock::now();
  if (!devices_.queues().busy() || failures_.collective_failure() || now - now_ < kWatchdogTick) {
    return false;
  }
  failures_.ExpireDeadlines(now);
  if (new_events_ || now >= failures_.review_at()) Review(requests_.pending().front(), true);
  return failures_.collective_failure().has_value();
}

bool Engine::WatchReplays() {
  if (!devices_.replays().has_graphs() || failures_.collective_failure()) return false;
  const Time now = Clock::now();
  const Replays replays = devices_.replays().Look(now);
  // One that ended before this rank answered an abort has its right result.
  if (!replays.stalled_since && !(replays.any && answered_abort_)) return false;
  const Stall stall{"the replay of a graph", group_.rank, replays.stalled_since.value_or(now),
                    device_timeout_ms_};
  const std::optional<Cause> cause = membership_->Read([&](const EventLog& log) {
    // A rank that has failed has aborted its kernels, which may release this rank's with junk.
    const bool aborted = std::ranges::count(log.events(), Event::Kind::kFailed, &Event::kind) != 0;
    return aborted ? log.GroupCause() : FindStallCause(log, stall, now);
  });
  if (cause) failures_.FailCollectives(*cause);
  return cause.has_value();
}

// A rank with operations on the device answers another's abort once they have failed, or ended.
bool Engine::WatchAborts() {
  if (failures_.collective_failure() || devices_.queues().busy()) return false;
  const auto has_abort = [this](AbortScope scope) PLAIT_REQUIRES(mutex_) {
    return membership_->Read([scope](const EventLog& log) { return log.HasAbort(scope); });
  };
  if (!has_abort(AbortScope::kOperations)) return false;
  const bool has_graphs = devices_.replays().has_graphs();
  // This rank's next replay could read what an aborted one has sent.
  if (has_graphs && (devices_.replays().IsRunning() || has_abort(AbortScope::kReplays))) {
    if (const auto cause = membership_->Read(std::mem_fn(&EventLog::GroupCause))) {
      failures_.FailCollectives(*cause);
      return true;
    }
  }
  if (!answered_abort_) {
    membership_->AllowAborts(has_graphs ? AbortScope::kOperations : AbortScope::kReplays);
    answered_abort_ = true;
  }
  return false;
}

}  // namespace plait::core
