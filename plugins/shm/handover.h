// Copying into and out of the segment, in the way that suits the processor's caches.
//
// Steering is for AMD's. They move a line whole to the core that reads it, as long as its readers
// go on to write it. Otherwise they share it, and the next write there is up to seven times as
// slow. So a block's only reader spoils a byte in each of its lines, and a block for several is
// written past the caches.
//
// Prefetching is for Intel's, where a core waits long for each line and asks for too few at once.
#pragma once

#include <atomic>

#include "plugins/shm/copy.h"

namespace plait::shm {

class Handover {
 public:
  enum class Way : uint8_t { kPlain, kSteered, kPrefetched };
  static constexpr uint64_t kStride = 64;

  static Way Suited() noexcept;

  // Without AVX2, every way is plain.
  explicit Handover(Way way);

  void Put(Bytes to, const std::byte* from, bool past_caches = false) const {
    if (Prefetches(to)) return CopyAhead(to, from, false);
    past_caches&& Steers(to) ? Stream(to, from) : Copy(to, from);
  }
  // For a block that may start in the cache line of a stamp, which is written next. Readers keep
  // taking that line away, so it comes last, and has to be won back only once.
  void PutBesideStamp(Bytes to, const std::byte* from) const {
    const uint64_t beside = -reinterpret_cast<uintptr_t>(to.data()) % kStride;
    if (beside == 0 || to.size() <= beside) return Put(to, from);
    Copy(to.subspan(beside), from + beside);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    Copy(to.first(beside), from);
  }
  // The only reader cannot take a block twice.
  void Take(Bytes to, std::byte* block, Readers readers, bool past_caches = false) const {
    if (Prefetches(to)) return CopyAhead(to, block, false);
    Steers(to) ? TakeByLines(to, block, readers, past_caches) : Copy(to, block);
  }
  // As Take, for a block that its only reader will be the next to fill.
  void TakeBack(Bytes to, std::byte* block) const {
    Prefetches(to) ? CopyAhead(to, block, true) : Take(to, block, Readers::kOne);
  }
  // For a block that its only reader has used in another way.
  void Spoil(Bytes block) const {
    if (!Steers(block)) return;
    for (uint64_t at = 0; at < block.size(); at += kStride) block[at] = {};
  }

 private:
  bool Steers(ConstBytes bytes) const { return way_ == Way::kSteered && bytes.size() >= kStride; }
  bool Prefetches(ConstBytes bytes) const {
    return way_ == Way::kPrefetched && bytes.size() >= 8 * kStride;
  }
  [[gnu::noinline]] static void Stream(Bytes to, const std::byte* from);
  [[gnu::noinline]] static void TakeByLines(Bytes to, std::byte* block, Readers readers,
                                            bool past_caches);
  [[gnu::noinline]] static void CopyAhead(Bytes to, const std::byte* from, bool claims_source);

  Way way_;
};

}  // namespace plait::shm
