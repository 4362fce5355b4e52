// The pattern of the algorithms that take ceil(log2 N) rounds, for any N.
//
// Each round has a stride, which halves from round to round and ends at 1. The ranks that are equal
// modulo the stride form a row. A row's even and odd positions were two rows in the round before,
// and are now merged. A rank talks only to its left and right neighbors in its row, which belong to
// the other half. With five ranks, the rows are:
//
//   stride 4:  [0 4] [1] [2] [3]
//   stride 2:  [0 2 4] [1 3]
//   stride 1:  [0 1 2 3 4]
//
// Every reduction on this pattern combines the even half's result with the odd half's, in that
// order. So all give the same bits, on every rank, however the buffer is divided.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "core/executor/team.h"

namespace plait::core {

class Butterfly {
 public:
  enum Side : uint8_t { kLeft, kRight };
  static constexpr std::array kSides{kLeft, kRight};

  // What a rank sends and receives in one round, by side. Any may be empty.
  struct Messages {
    bool empty() const {
      return to[kLeft].empty() && to[kRight].empty() && from[kLeft].empty() && from[kRight].empty();
    }

    std::array<ConstBytes, 2> to{};
    std::array<Bytes, 2> from{};
  };

  static uint64_t Rounds(const Team& team) { return std::bit_width<unsigned>(team.size() - 1); }
  static Butterfly BeforeFirst(const Team& team) { return {team, 1 << Rounds(team)}; }
  static Butterfly AfterLast(const Team& team) { return {team, 0}; }

  // These two skip a round in which this rank is alone in its row, and return false at the end.
  bool Next() {
    stride_ /= 2;
    while (stride_ != 0 && row_size() == 1) stride_ /= 2;
    return stride_ != 0;
  }
  bool Previous() {
    stride_ = stride_ == 0 ? 1 : 2 * stride_;
    return row_size() > 1;
  }

  int stride() const { return stride_; }
  bool last() const { return stride_ == 1; }
  int row_size() const { return (size_ - rank_ % stride_ + stride_ - 1) / stride_; }
  int position() const { return rank_ / stride_; }
  bool even() const { return position() % 2 == 0; }
  int neighbor(Side side) const { return side == kLeft ? rank_ - stride_ : rank_ + stride_; }
  bool InRow(int rank) const { return rank % stride_ == rank_ % stride_; }
  bool InOwnHalf(int rank) const { return rank % (2 * stride_) == rank_ % (2 * stride_); }

  // In a swap, every rank gets what the other half knows. Positions 2i and 2i + 1 are partners. If
  // the row's last rank has none, its left neighbor sends to it as well.
  Side swap_source() const { return even() && neighbor(kRight) < size_ ? kRight : kLeft; }
  bool IsSwapTarget(Side side) const {
    if (side == kLeft) return !even();
    return even() ? neighbor(kRight) < size_ : position() + 2 == row_size();
  }
  Messages Swap(ConstBytes mine, Bytes theirs) const {
    Messages messages;
    messages.from[swap_source()] = theirs;
    for (const Side side : kSides) {
      if (IsSwapTarget(side)) messages.to[side] = mine;
    }
    return messages;
  }

  // Adds the messages to the team's next round.
  void Add(Team& team, const Messages& messages) const {
    for (const Side side : kSides) team.Recv(neighbor(side), messages.from[side]);
    for (const Side side : kSides) team.Send(neighbor(side), messages.to[side]);
  }

 private:
  Butterfly(const Team& team, int stride)
      : rank_(team.rank()), size_(team.size()), stride_(stride) {}

  int rank_;
  int size_;
  int stride_;
};

}  // namespace plait::core
