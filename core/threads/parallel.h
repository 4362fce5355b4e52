// The threads among which shm divides a large collective: the application's pool, if it has given
// one, or else workers of Plait's own. Thread-safe.
#pragma once

#include <cstdint>

#include "plait/plait.h"

namespace plait::core {

void SetThreadPool(const plait_thread_pool* pool);

// How many threads the calling one may use. `wanted` is 0 for as many as fit. A thread of Plait's
// own gets 1, since it runs while the application computes.
uint32_t UsableThreads(uint32_t wanted);

// Calls `work` for each index below `count`, and returns when all have returned. Each call has this
// thread's floating-point mode, so that the result does not depend on which thread made it.
void RunInParallel(uint32_t count, void (*work)(void* argument, uint32_t index), void* argument);

}  // namespace plait::core
