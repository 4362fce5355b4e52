// Helpers for the AGE tests, which check a backend after many calls, groups or pending operations.
#pragma once

#include "testing/conformance/age/workload.h"

namespace plait::conformance {

inline uint64_t ByLevel(const Rank& rank, uint64_t smoke, uint64_t quick, uint64_t full) {
  return rank.level() == Level::kSmoke ? smoke : rank.level() == Level::kQuick ? quick : full;
}

// Enough to wrap a counter, and to go on for a while.
constexpr uint64_t kPast8Bits = 256 + 64;
constexpr uint64_t kPast16Bits = 65536 + 512;

// Above most backends' limit for eager messages.
constexpr uint64_t kRendezvousBytes = 66 * kKiB;

// Sends to the next rank, and receives from the one before. Rank 0 alone sends first, so the calls
// may block.
void AddRingMessages(Workload& work, const Group& group, Call call);

// A VariedCall or, for PLAIT_SEND, messages around the ring.
void AddCall(Workload& work, const Group& group, plait_kind kind, uint64_t number, uint64_t bytes);

// Makes random calls with full checks, after a test has aged the backend or filled its queues.
// Every rank makes them in the same order. Their messages have tag 0, or 2^31 and above.
::testing::AssertionResult RandomCallsWork(Rank& rank, const Group& group, uint64_t calls,
                                           std::optional<plait_kind> kind = std::nullopt);

}  // namespace plait::conformance
