// Plain copies, and prefetches of a cache line or a pair of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace plait::shm {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

// How many other ranks read a block in the segment.
enum class Readers : bool { kOne, kSeveral };

inline void Copy(void* to, const void* from, uint64_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}
inline void Copy(void* to, ConstBytes from) { Copy(to, from.data(), from.size()); }
inline void Copy(Bytes to, const void* from) { Copy(to.data(), from, to.size()); }

inline void PrefetchPair(const void* start) {
  for (const int offset : {0, 64}) __builtin_prefetch(static_cast<const char*>(start) + offset);
}

inline void PrefetchLineForWrite(const void* line) {
#ifdef __x86_64__
  // The builtin would fetch it only for reading, unless the build named a processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

inline void PrefetchPairForWrite(const void* start) {
  for (const int offset : {0, 64}) PrefetchLineForWrite(static_cast<const char*>(start) + offset);
}

}  // namespace plait::shm
