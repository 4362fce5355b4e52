// How far the tests of age go.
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
inline void AddRingMessages(Workload& work, const Group& group, Call call) {
  const int self = group.rank();
  Call send = call;
  send.kind = PLAIT_SEND;
  send.peer = (self + 1) % group.size();
  send.any_source = false;
  call.kind = PLAIT_RECV;
  call.peer = (self + group.size() - 1) % group.size();
  work.Add(self == 0 ? send : call);
  work.Add(self == 0 ? call : send);
}

// Any of the collectives that have data or, for PLAIT_SEND, messages around the ring.
inline void AddAnyCall(Workload& work, const Group& group, uint64_t choice, uint64_t number,
                       uint64_t bytes) {
  choice %= kCollectives.size() + 1;
  if (choice == kCollectives.size()) {
    AddRingMessages(work, group, {.number = number, .bytes = bytes});
  } else {
    work.Add(VariedCall(kCollectives[choice], number, bytes, group.size()));
  }
}

// Each way in turn, and mostly blocking, which is quickest.
inline Posting PostingOf(uint64_t round) {
  return round % 8 == 3   ? Posting::kOneByOne
         : round % 8 == 6 ? Posting::kBatch
                          : Posting::kBlocking;
}

}  // namespace plait::conformance
