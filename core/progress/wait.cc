#include "core/progress/wait.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "core/abi/guard.h"
#include "core/os/crowding.h"
#include "core/os/per_thread.h"
#include "core/progress/background.h"
#include "core/settings/settings.h"
#include "core/threads/cpu_share.h"

namespace plait::core {
namespace {

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// If this thread shares its core, polling only delays the rank that it waits for.
constinit thread_local Crowding crowding;  // NOLINT(bugprone-throwing-static-initialization)

// The last wait that gave up at its deadline. A caller that checks for signals waits in slices, and
// those must not each spin anew.
struct Unfinished {
  const void* goal = nullptr;
  Time idle_since{};
};
constinit thread_local Unfinished unfinished;  // NOLINT(bugprone-throwing-static-initialization)

Time Yield(Time before) {
  sched_yield();
  const Time after = Clock::now();
  crowding.NoteYield(after - before, TimesSwitchedOut);
  return after;
}

void Sleep(ProgressSource& source, Goal goal, Time deadline) {
  std::optional<Doorbell>& bell = PerThread<std::optional<Doorbell>>();
  if (!bell || bell->inherited()) bell.emplace();
  source.sleepers.Add(*bell);
  std::array<pollfd, 1 + WaitSet::kDescriptors> polled{{{bell->fd(), POLLIN, 0}}};
  if (const std::optional<WaitSet> set = source.PrepareToSleep(); set && !goal.reached()) {
    for (int i = 0; i < WaitSet::kDescriptors; ++i)
      polled[1 + i] = {set->descriptors[i], POLLIN, 0};
    PollUntil(polled, std::min(set->until, deadline));
  }
  source.sleepers.Remove(*bell);
  if (polled[0].revents != 0) bell->Clear();
}

// Polls a few times without looking at the clock. Returns whether anything happened.
bool Poll(ProgressSource& source, Goal goal, Time now) {
  for (int polls = PollsPerClockRead(); polls > 0; --polls) {
    if (source.Advance(now) || goal.reached()) return true;
    // Not every time, since a pause is as long as a trip between cores.
    if (polls % 8 == 0) Relax();
  }
  return false;
}

bool ShouldSleep(const ProgressSource& source, Goal goal, Clock::duration idle, Time now) {
  if (idle >= source.spin) return true;
  return idle >= kSharedSpin &&
         (!goal.needs_peer || crowding.shared() || CpuShare::Get().IsShort(now));
}

void AwaitSlowly(ProgressSource& source, Goal goal, Time deadline) {
  Time now = Clock::now();
  const Unfinished earlier = std::exchange(unfinished, {});
  Time idle_since = earlier.goal == &goal.state ? earlier.idle_since : now;
  Time next_yield = now + kSpinBeforeYield;
  while (!goal.reached() && now < deadline) {
    const bool changed = Poll(source, goal, now) || Background::AdvanceOthers(source, now);
    if (goal.reached()) return;
    const Time polled = std::exchange(now, Clock::now());
    if (changed) {
      idle_since = now;
      next_yield = now + kSpinBeforeYield;
      continue;
    }
    crowding.NotePolls(polled, now);
    if (ShouldSleep(source, goal, now - idle_since, now)) {
      Sleep(source, goal, deadline);
      now = Clock::now();
    } else if (crowding.crowded() || now >= next_yield) {
      now = Yield(now);
      const auto gap = std::min<Clock::duration>(now - idle_since, kMaxYieldGap);
      next_yield = crowding.shared() ? now : now + gap;
    }
  }
  if (!goal.reached()) unfinished = {&goal.state, idle_since};
}

}  // namespace

int PollsPerClockRead() { return crowding.crowded() ? 1 : kPollsPerClockRead; }

void Await(ProgressSource& source, Goal goal, Time now, Time deadline) noexcept {
  if (goal.reached()) return;
  if (deadline <= now) {
    Guard([&] { source.Advance(now); });
    return;
  }
  Guard([&] { Poll(source, goal, now); });
  if (goal.reached()) return;

  ++source.waiters;
  // Even with no memory or descriptors, this cannot return while the plugin has the buffers.
  while (Guard([&] { AwaitSlowly(source, goal, deadline); }) != PLAIT_OK) {
    std::this_thread::sleep_for(kOutOfMemoryPause);
  }
  if (--source.waiters != 0 || !source.has_work()) return;
  Guard([&] { goal.reached() ? Background::Notify(source, false) : Background::HandOver(source); });
}

}  // namespace plait::core
