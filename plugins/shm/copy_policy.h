// Copying into and out of the segment, in the mode that suits the processor's caches:
//
// - Steered, for AMD's. They move a cache line to the core that reads it, but only while its
//   readers go on to write it. Otherwise they share the line, and the next write to it is up to
//   seven times as slow. So a block's only reader dirties each line, by writing a byte in it, and a
//   block for several readers is written with non-temporal stores, which bypass the caches.
// - Prefetched, for Intel's, where a core waits long for each line and asks for too few at once.
#pragma once

#include <atomic>

#include "plugins/shm/copy.h"

namespace plait::shm {

class CopyPolicy {
 public:
  enum class Mode : uint8_t { kPlain, kSteered, kPrefetched };
  static constexpr uint64_t kStride = 64;

  static Mode DefaultMode() noexcept;

  // Without AVX2, every mode is plain.
  explicit CopyPolicy(Mode mode);

  void Write(Bytes to, const std::byte* from, bool non_temporal = false) const {
    if (Prefetches(to)) return CopyAhead(to, from, false);
    non_temporal&& Steers(to) ? WriteNonTemporal(to, from) : Copy(to, from);
  }
  // For a block that may start in the cache line of a sequence number. The reader polls that line,
  // which takes it from this core, so it is written last and has to be fetched only once.
  void WriteBesideSequence(Bytes to, const std::byte* from) const {
    const uint64_t beside = -reinterpret_cast<uintptr_t>(to.data()) % kStride;
    if (beside == 0 || to.size() <= beside) return Write(to, from);
    Copy(to.subspan(beside), from + beside);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    Copy(to.first(beside), from);
  }
  // With one reader, this may dirty the block, which then cannot be read again.
  void Read(Bytes to, std::byte* block, Readers readers, bool non_temporal = false) const {
    if (Prefetches(to)) return CopyAhead(to, block, false);
    Steers(to) ? ReadByLines(to, block, readers, non_temporal) : Copy(to, block);
  }
  // As Read, when the block's only reader will be the next to write it.
  void ReadAndReclaim(Bytes to, std::byte* block) const {
    Prefetches(to) ? CopyAhead(to, block, true) : Read(to, block, Readers::kOne);
  }
  // For a block that its only reader has reduced, instead of calling Read.
  void DirtyLines(Bytes block) const {
    if (!Steers(block)) return;
    for (uint64_t at = 0; at < block.size(); at += kStride) block[at] = {};
  }

 private:
  bool Steers(ConstBytes bytes) const { return mode_ == Mode::kSteered && bytes.size() >= kStride; }
  bool Prefetches(ConstBytes bytes) const {
    return mode_ == Mode::kPrefetched && bytes.size() >= 8 * kStride;
  }
  [[gnu::noinline]] static void WriteNonTemporal(Bytes to, const std::byte* from);
  [[gnu::noinline]] static void ReadByLines(Bytes to, std::byte* block, Readers readers,
                                            bool non_temporal);
  [[gnu::noinline]] static void CopyAhead(Bytes to, const std::byte* from, bool will_write_source);

  Mode mode_;
};

}  // namespace plait::shm
