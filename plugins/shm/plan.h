// Every collective as one pattern: the senders each have a block for each receiver, which stores
// its blocks side by side or reduces them. An allreduce or a reduce is a reduce-scatter with a
// shared result: every rank reduces one share, and passes it to the ranks that have an output.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/operation/traits.h"
#include "plait/plugin.h"
#include "plugins/shm/copy.h"

namespace plait::shm {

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
  Plan(const plait_task& task, const core::KindTraits& kind, int size)
      : task_(&task),
        size_(size),
        root_(kind.root),
        reduces_(kind.reduces),
        shares_result_(kind.reduces && !HasBlocks(kind.input)),
        scatters_(kind.reduces || HasBlocks(kind.input)),
        gathers_(HasBlocks(kind.output)),
        counted_(kind.counted()),
        bytes_(task.count * task.element_bytes) {}

  const plait_task& task() const { return *task_; }
  uint64_t bytes() const { return bytes_; }  // Of `count` elements.
  // Whether a sender has a different block for each receiver.
  bool scatters() const { return scatters_; }
  // How many blocks the larger of a rank's buffers has, at most.
  uint64_t blocks() const { return scatters_ || gathers_ ? size_ : 1; }
  bool reduces() const { return reduces_; }
  bool shares_result() const { return shares_result_; }
  bool rooted() const { return root_ != Root::kNone; }
  bool Sends(int rank) const { return root_ != Root::kSends || rank == task_->peer; }
  int first_sender() const { return root_ == Root::kSends ? task_->peer : 0; }
  int last_sender() const {
    return root_ == Root::kSends ? task_->peer : static_cast<int>(size_) - 1;
  }
  bool HasOutput(int rank) const { return root_ != Root::kReceives || rank == task_->peer; }
  // Whether the rank reads blocks: for its output, or to reduce its share.
  bool Receives(int rank) const { return HasOutput(rank) || shares_result_; }
  // Of a whole input, or of a shared result.
  Readers readers() const {
    const bool one = size_ <= 2 || root_ == Root::kReceives || (scatters_ && !shares_result_);
    return one ? Readers::kOne : Readers::kSeveral;
  }
  // Whether the rank's output, if any, needs nothing from the others.
  bool OnlySends(int rank) const {
    return root_ == (rank == task_->peer ? Root::kSends : Root::kReceives);
  }

  // The `count` elements of a buffer; empty where this rank has no such buffer.
  ConstBytes input() const { return Within(Input(), 0, bytes_); }
  Bytes output() const { return Within(Output(), 0, bytes_); }

  ConstBytes BlockFor(int receiver) const {
    if (shares_result_) return Part(input(), receiver * share(), share());
    if (!scatters_) return input();
    return Block(Input(), task_->input_counts, task_->input_offsets, receiver);
  }
  // Where this rank stores a sender's block, or that rank's share of a shared result.
  Bytes BlockFrom(int sender) const {
    if (shares_result_) return Part(output(), sender * share(), share());
    if (!gathers_) return output();
    return Block(Output(), task_->output_counts, task_->output_offsets, sender);
  }

  // The same on every rank, except in an alltoallv.
  uint64_t LongestBlock() const {
    if (shares_result_) return share();
    if (!counted_) return bytes_;
    const uint64_t* counts = scatters_ ? task_->input_counts : task_->output_counts;
    return *std::max_element(counts, counts + size_) * task_->element_bytes;
  }

 private:
  using Root = core::Root;

  static bool HasBlocks(core::Shape shape) {
    return shape == core::Shape::kPerRank || shape == core::Shape::kCounted;
  }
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
    if (!counted_) return Within(buffer, rank * bytes_, bytes_);
    return Within(buffer, offsets[rank] * task_->element_bytes,
                  counts[rank] * task_->element_bytes);
  }

  const plait_task* task_ = nullptr;
  uint32_t size_ = 1;
  Root root_ = Root::kNone;
  bool reduces_ = false;
  bool shares_result_ = false;
  bool scatters_ = false;
  bool gathers_ = false;
  bool counted_ = false;
  uint64_t bytes_ = 0;
};

}  // namespace plait::shm
