// Copying between ranks' memory.
#pragma once

#include <cstring>

#include "plugins/shm/plan.h"

namespace plait::shm {

inline void Copy(void* to, const void* from, uint64_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}
inline void Copy(void* to, ConstBytes from) { Copy(to, from.data(), from.size()); }
inline void Copy(Bytes to, const void* from) { Copy(to.data(), from, to.size()); }

// Fetches a pair of cache lines for reading, ahead of time.
inline void FetchLines(const void* start) {
  for (const int offset : {0, 64}) __builtin_prefetch(static_cast<const char*>(start) + offset);
}

// Fetches a cache line for writing, ahead of time.
inline void ClaimLine(const void* line) {
#ifdef __x86_64__
  // The builtin would fetch it only for reading, unless the build named a processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Likewise, for a pair.
inline void ClaimLines(const void* start) {
  for (const int offset : {0, 64}) ClaimLine(static_cast<const char*>(start) + offset);
}

}  // namespace plait::shm
