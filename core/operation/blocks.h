// The parts of a task's buffers: a block for each rank, and pieces for pipelining.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "plait/plugin.h"

namespace plait::core {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline uint64_t PieceCount(uint64_t bytes, uint64_t piece) { return (bytes + piece - 1) / piece; }

// Zero past the end.
inline uint64_t PieceBytes(uint64_t bytes, uint64_t index, uint64_t piece) {
  return std::min(piece, bytes - std::min(bytes, index * piece));
}

template <typename Byte>
std::span<Byte> Piece(std::span<Byte> whole, uint64_t index, uint64_t piece) {
  return whole.subspan(std::min<uint64_t>(index * piece, whole.size()),
                       PieceBytes(whole.size(), index, piece));
}

// A buffer with a block for each rank, of equal or of given counts.
template <typename Byte>
struct Blocks {
  Byte* base;
  uint64_t element_bytes;
  uint64_t count;
  const uint64_t* counts;
  const uint64_t* offsets;

  uint64_t bytes(int rank) const {
    return (counts != nullptr ? counts[rank] : count) * element_bytes;
  }
  uint64_t Longest(int ranks) const {
    return (counts != nullptr ? *std::max_element(counts, counts + ranks) : count) * element_bytes;
  }
  uint64_t Total(int ranks) const {
    return (counts != nullptr ? std::reduce(counts, counts + ranks) : count * ranks) *
           element_bytes;
  }
  std::span<Byte> operator[](int rank) const {
    if (bytes(rank) == 0) return {};
    return {base + (counts != nullptr ? offsets[rank] : rank * count) * element_bytes, bytes(rank)};
  }
};

inline Blocks<const std::byte> InputBlocks(const plait_task& task) {
  return {static_cast<const std::byte*>(task.input), task.element_bytes, task.count,
          task.input_counts, task.input_offsets};
}

inline Blocks<std::byte> OutputBlocks(const plait_task& task) {
  return {static_cast<std::byte*>(task.output), task.element_bytes, task.count, task.output_counts,
          task.output_offsets};
}

// The counts that all ranks give alike, in a "V" form other than the all-to-all. Null in a plain
// one.
inline const uint64_t* SharedCounts(const plait_task& task) {
  return task.input_counts != nullptr ? task.input_counts : task.output_counts;
}

// The buffer of `count` elements; empty on a rank that does not use it.
inline ConstBytes Input(const plait_task& task) {
  if (task.input == nullptr) return {};
  return {static_cast<const std::byte*>(task.input), task.count * task.element_bytes};
}

inline Bytes Output(const plait_task& task) {
  if (task.output == nullptr) return {};
  return {static_cast<std::byte*>(task.output), task.count * task.element_bytes};
}

}  // namespace plait::core
