// Waiting for a request: the waiting thread does the work, spins briefly, then sleeps.
#pragma once

#include "core/engine/engine.h"

namespace plait::core {

struct Goal {
  bool reached() const { return request.reached(state); }

  const Request& request;
  plait_state state = PLAIT_COMPLETE;
};

// How often this thread should poll between looks at the clock.
int PollsPerLook();

// Returns when the goal is reached, or at `give_up`. `now` is a recent time.
void Await(Engine& engine, Goal goal, Time now, Time give_up = kNever) noexcept;

// Throws unless Report can write to it.
void CheckResult(const plait_result* result);
// Where the request stands, as the API gives it. `result` may be null.
plait_status Report(const Request& request, plait_result* result,
                    plait_state goal = PLAIT_COMPLETE);

}  // namespace plait::core
