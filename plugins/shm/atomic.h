// The atomics and fences through which ranks synchronize. memory_order_test replaces them with a
// model of C++'s weakest behavior, which x86 would hide.
#pragma once

#ifdef PLAIT_SHM_MEMORY_MODEL
#include "plugins/shm/test_memory_model.h"
#else
#include <atomic>

namespace plait::shm {

template <typename Word>
using Atomic = std::atomic<Word>;

[[gnu::always_inline]] inline void Fence(std::memory_order order) {
  std::atomic_thread_fence(order);
}

}  // namespace plait::shm
#endif
