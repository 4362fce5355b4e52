// How a sender's blocks of a small collective lie in its cell.
#pragma once

#include "plugins/shm/layout.h"
#include "plugins/shm/plan.h"

namespace plait::shm {

struct Payload {
  // With `widening`, it is that of a partial result.
  Payload(const Plan& plan, int ranks, uint64_t widening = 1)
      : stride(plan.scatters() && !plan.shares_result() ? plan.LongestBlock() * widening : 0),
        bytes(widening * (plan.shares_result()
                              ? plan.bytes()
                              : plan.LongestBlock() * (plan.scatters() ? ranks : 1))) {}

  // A payload that does not fit beside the sequence number starts on a cache line.
  std::byte* In(Cell& cell, int receiver) const {
    constexpr uint64_t kStart = offsetof(Cell, payload);
    return cell.payload.data() + (bytes <= kLine - kStart ? 0 : 64 - kStart) + receiver * stride;
  }

  uint64_t stride;  // 0 if all receivers read the same block.
  uint64_t bytes;
};

}  // namespace plait::shm
