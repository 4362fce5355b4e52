// Waiting for a request. The waiting thread makes the progress itself: it spins, yields, then
// sleeps. Waking takes tens of microseconds, so a thread with a core to itself spins for long.
#pragma once

#include <atomic>

#include "core/progress/source.h"
#include "plait/plait.h"

namespace plait::core {

struct Goal {
  bool reached() const { return state.load(std::memory_order_acquire) >= wanted; }

  const std::atomic<plait_state>& state;
  plait_state wanted = PLAIT_COMPLETE;
  // False for a message from this rank itself, which is how a server waits for any news. That is
  // worth no long spin.
  bool needs_peer = true;
};

// Fewer if this thread shares its core.
int PollsPerClockRead();

// Returns when the goal is reached, or at `deadline`. `now` is a recent time.
void Await(ProgressSource& source, Goal goal, Time now, Time deadline = kNever) noexcept;

}  // namespace plait::core
