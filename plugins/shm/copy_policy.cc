#include "plugins/shm/copy_policy.h"

namespace plait::shm {

#ifdef __x86_64__

namespace {

using HalfLine = char __attribute__((vector_size(32), aligned(1), may_alias));

// Dirties the lines of `from` unless it is const. memcpy would use a string instruction, which
// reads another core's lines more slowly.
template <bool NonTemporal, typename Byte>
[[gnu::target("avx2")]] void CopyLines(Bytes to, Byte* from) {
  constexpr uint64_t kStride = CopyPolicy::kStride;
  uint64_t at = NonTemporal ? -reinterpret_cast<uintptr_t>(to.data()) % kStride : 0;
  Copy(to.first(at), from);
  for (; at + kStride <= to.size(); at += kStride) {
    const auto* const source = reinterpret_cast<const HalfLine*>(from + at);
    auto* const line = reinterpret_cast<HalfLine*>(&to[at]);
    const HalfLine low = source[0];
    const HalfLine high = source[1];
    if constexpr (NonTemporal) {
      asm volatile("vmovntdq %1, %0" : "=m"(line[0]) : "x"(low));
      asm volatile("vmovntdq %1, %0" : "=m"(line[1]) : "x"(high));
    } else {
      line[0] = low;
      line[1] = high;
    }
    if constexpr (!std::is_const_v<Byte>) from[at] = {};
  }
  Copy(to.subspan(at), from + at);
  // A release does not order those stores.
  if constexpr (NonTemporal) asm volatile("sfence" : : : "memory");
}

// Fetches nothing beyond either block, since that may be another core's to write.
template <bool WillWriteSource>
[[gnu::target("avx2")]] void CopyLinesAhead(Bytes to, const std::byte* from) {
  constexpr uint64_t kStride = CopyPolicy::kStride;
  constexpr uint64_t kAhead = 2048;
  uint64_t at = 0;
  for (uint64_t ahead = 0; ahead < to.size(); ahead += kStride) {
    WillWriteSource ? PrefetchLineForWrite(from + ahead) : __builtin_prefetch(from + ahead);
    PrefetchLineForWrite(&to[ahead]);
    if (ahead < kAhead) continue;
    const auto* const source = reinterpret_cast<const HalfLine*>(from + at);
    const HalfLine low = source[0];
    const HalfLine high = source[1];
    reinterpret_cast<HalfLine*>(&to[at])[0] = low;
    reinterpret_cast<HalfLine*>(&to[at])[1] = high;
    at += kStride;
  }
  Copy(to.subspan(at), from + at);
}

}  // namespace

CopyPolicy::Mode CopyPolicy::DefaultMode() noexcept {
  __builtin_cpu_init();
  if (__builtin_cpu_is("amd")) return Mode::kSteered;
  return __builtin_cpu_is("intel") ? Mode::kPrefetched : Mode::kPlain;
}

CopyPolicy::CopyPolicy(Mode mode) : mode_(__builtin_cpu_supports("avx2") ? mode : Mode::kPlain) {}

void CopyPolicy::CopyAhead(Bytes to, const std::byte* from, bool will_write_source) {
  if (to.data() == from) return;
  will_write_source ? CopyLinesAhead<true>(to, from) : CopyLinesAhead<false>(to, from);
}

void CopyPolicy::WriteNonTemporal(Bytes to, const std::byte* from) {
  if (to.data() != from) CopyLines<true>(to, from);
}

void CopyPolicy::ReadByLines(Bytes to, std::byte* block, Readers readers, bool non_temporal) {
  const auto copy = [&](auto* from) {
    non_temporal ? CopyLines<true>(to, from) : CopyLines<false>(to, from);
  };
  readers == Readers::kOne ? copy(block) : copy(static_cast<const std::byte*>(block));
}

#else

CopyPolicy::Mode CopyPolicy::DefaultMode() noexcept { return Mode::kPlain; }
CopyPolicy::CopyPolicy(Mode /*mode*/) : mode_(Mode::kPlain) {}
void CopyPolicy::CopyAhead(Bytes to, const std::byte* from, bool /*will_write_source*/) {
  Copy(to, from);
}
void CopyPolicy::WriteNonTemporal(Bytes to, const std::byte* from) { Copy(to, from); }
void CopyPolicy::ReadByLines(Bytes to, std::byte* block, Readers /*readers*/,
                             bool /*non_temporal*/) {
  Copy(to, block);
}

#endif

}  // namespace plait::shm
