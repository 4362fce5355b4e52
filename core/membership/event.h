// A fact about one member of a group, which the control mesh spreads to all of them.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "core/net/wire.h"
#include "core/os/clock.h"
#include "plait/plait.h"

namespace plait::core {

// What a rank's abort of its device plugin cuts short. Each includes those before it.
enum class AbortScope : uint8_t { kNothing, kOperations, kReplays };

struct Event {
  // What is known of `rank`. Its kLeft is called its goodbye. The values are on the wire.
  enum class Kind : uint8_t {
    kDead,   // Its process is gone, with no goodbye. Another rank reports this.
    kEnded,  // As kDead, but its goodbye may have been lost, since its neighbors left too.
    kLeft,   // It destroyed the group, or exited. `ranks` is the outcome of a shrink, if any.
    // Another rank's connections to it are rejected, which proves no death. `index` is 1 if its
    // goodbye may have been lost, as in kEnded.
    kUnreachable,
    kFailed,        // It can finish no more collectives.
    kTimedOut,      // As kFailed, because its deadline passed.
    kResponsive,    // Its answer to any rank's kTimedOut, which shows that it is running.
    kDisconnected,  // It can exchange no more messages with rank `index`, or with any if that is
                    // -1.
    kProposal,      // In round `index` of a shrink, it proposes `ranks` as the survivors.
    kDecision,      // It has decided that `ranks` are the survivors.
    kOpenDeviceRequest,  // It needs every member to open the device plugin that `reason` names.
    // An abort with the AbortScope `index` can no longer feed its streams undefined data unawares.
    // It also asks every other member to say so.
    kReadyForAbort,
    kReadyToGrow,  // It has set up the larger group that may succeed this one.
    kAdmitted,     // It was a member before this group grew, and says that the newcomers are in.
  };

  Kind kind;
  int rank;
  int index = 0;
  // The last collective that `rank` finished or, in kResponsive, called. Creation is number 0.
  int64_t sequence = 0;
  plait_status status = PLAIT_ERROR_PEER_LOST;
  std::string reason{};
  std::vector<int> ranks{};
  Time heard{};  // When this process learned of the event. Not sent.

  // A group has at most one event for each key.
  auto key() const { return std::tuple(kind, rank, index); }
};

std::string EncodeEvent(const Event& event);
// Throws unless the event is well formed for a group of `size`.
Event DecodeEvent(Reader& reader, int size);

}  // namespace plait::core
