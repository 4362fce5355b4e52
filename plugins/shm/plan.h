// Every collective as one pattern: some ranks give blocks, and some take a block from each giver,
// to store side by side or to reduce. An allreduce is a reduce-scatter whose results are shared.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "plait/plugin.h"

namespace plait::shm {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

// How many other ranks read a block in the segment.
enum class Readers : bool { kOne, kSeveral };

// Empty past the end.
template <typename Byte>
std::span<Byte> Part(std::span<Byte> whole, uint64_t start, uint64_t bytes) {
  start = std::min<uint64_t>(start, whole.size());
  return whole.subspan(start, std::min<uint64_t>(bytes, whole.size() - start));
}

class Plan {
 public:
  Plan() = default;
  // `kind` is the task's. Where it is a constant, most of what follows folds away.
  Plan(const plait_task& task, plait_kind kind, int size)
      : task_(&task),
        size_(size),
        traits_(kTraits[kind]),
        bytes_(task.count * task.element_bytes) {}

  const plait_task& task() const { return *task_; }
  uint64_t bytes() const { return bytes_; }  // Of `count` elements.
  // Whether a giver has a different block for each taker.
  bool spreads() const { return (traits_ & kSpreads) != 0; }
  bool reduces() const { return (traits_ & kReduces) != 0; }
  bool shares() const { return (traits_ & kShares) != 0; }
  bool rooted() const { return (traits_ & (kRootGives | kRootGets)) != 0; }
  bool Gives(int rank) const { return (traits_ & kRootGives) == 0 || rank == task_->peer; }
  int first_giver() const { return (traits_ & kRootGives) != 0 ? task_->peer : 0; }
  int last_giver() const {
    return (traits_ & kRootGives) != 0 ? task_->peer : static_cast<int>(size_) - 1;
  }
  // Whether the rank has an output.
  bool Gets(int rank) const { return (traits_ & kRootGets) == 0 || rank == task_->peer; }
  // Of a whole input, or of a shared result.
  Readers readers() const {
    const bool one = size_ <= 2 || (traits_ & kRootGets) != 0 || (spreads() && !shares());
    return one ? Readers::kOne : Readers::kSeveral;
  }
  // Whether the rank needs nothing of the others'.
  bool OnlySends(int rank) const {
    return (traits_ & (rank == task_->peer ? kRootGives : kRootGets)) != 0;
  }

  // The `count` elements of a buffer; empty where this rank has no such buffer.
  ConstBytes input() const { return Within(Input(), 0, bytes_); }
  Bytes output() const { return Within(Output(), 0, bytes_); }

  ConstBytes BlockFor(int taker) const {
    if (shares()) return Part(input(), taker * share(), share());
    if (!spreads()) return input();
    return Block(Input(), task_->input_counts, task_->input_offsets, taker);
  }
  // Where this rank keeps what a giver gave or, if results are shared, what it computed.
  Bytes BlockFrom(int giver) const {
    if (shares()) return Part(output(), giver * share(), share());
    if ((traits_ & kCollects) == 0) return output();
    return Block(Output(), task_->output_counts, task_->output_offsets, giver);
  }

  // The same on every rank, except in an alltoallv.
  uint64_t LongestBlock() const {
    if (shares()) return share();
    if (!counted()) return bytes_;
    const uint64_t* counts = spreads() ? task_->input_counts : task_->output_counts;
    return *std::max_element(counts, counts + size_) * task_->element_bytes;
  }

 private:
  enum Trait : uint8_t {
    kSpreads = 1,
    kCollects = 2,
    kReduces = 4,
    kShares = 8,
    kRootGives = 16,
    kRootGets = 32,
    kCounted = 64,
  };
  // Indexed by plait_kind.
  static constexpr uint8_t kTraits[] = {
      0,
      0,                                          // barrier
      kRootGives,                                 // broadcast
      kSpreads | kReduces | kShares,              // allreduce
      kSpreads | kReduces | kShares | kRootGets,  // reduce
      kCollects,                                  // allgather
      kCollects | kCounted,                       // allgatherv
      kCollects | kRootGets,                      // gather
      kCollects | kRootGets | kCounted,           // gatherv
      kSpreads | kRootGives,                      // scatter
      kSpreads | kRootGives | kCounted,           // scatterv
      kSpreads | kReduces,                        // reduce_scatter
      kSpreads | kReduces | kCounted,             // reduce_scatterv
      kSpreads | kCollects,                       // alltoall
      kSpreads | kCollects | kCounted,            // alltoallv
  };

  bool counted() const { return (traits_ & kCounted) != 0; }
  const std::byte* Input() const { return static_cast<const std::byte*>(task_->input); }
  std::byte* Output() const { return static_cast<std::byte*>(task_->output); }
  // Whole cache lines, so that no two ranks write to one.
  uint64_t share() const { return ((bytes_ + size_ - 1) / size_ + 63) / 64 * 64; }

  template <typename Byte>
  static std::span<Byte> Within(Byte* buffer, uint64_t start, uint64_t bytes) {
    return buffer == nullptr || bytes == 0 ? std::span<Byte>() : std::span(buffer + start, bytes);
  }
  template <typename Byte>
  std::span<Byte> Block(Byte* buffer, const uint64_t* counts, const uint64_t* offsets,
                        int rank) const {
    if (!counted()) return Within(buffer, rank * bytes_, bytes_);
    return Within(buffer, offsets[rank] * task_->element_bytes,
                  counts[rank] * task_->element_bytes);
  }

  const plait_task* task_ = nullptr;
  uint32_t size_ = 1;
  uint8_t traits_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace plait::shm
