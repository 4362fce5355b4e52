// What the core asks of shm beyond plugin.h. The two ship together, so this is no public interface.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "plait/plugin.h"

namespace plait {

struct ShmExtension {
  static constexpr const char* kName = "plait.private.shm.1";

  // Asked before a receive from any source takes a message. If the answer is no, shm completes the
  // receive with PLAIT_ERROR_ABORTED, and the message goes to the next one.
  using Claim = bool (*)(const plait_task& receive);

  // shm's own. A plugin that wraps shm has another, and its transports are not shm's.
  decltype(plait_plugin::open) open;
  // From now on, sends, receives and their outcomes name each member by its entry in `ranks`, which
  // ascend and outlive the transport. `claim` may be null.
  void (*join_group)(plait_transport* transport, std::span<const int> ranks, Claim claim);
  // As fail_peer, but the messages that the peer sent whole can still be received, except
  // on `headers`, a channel whose messages only announce sends that are not finished.
  void (*end_peer)(plait_transport* transport, int peer, uint32_t headers);
  // A word for the number of the last collective that a rank finished. It outlives that rank.
  std::atomic<int64_t>& (*last_finished)(plait_transport* transport, int rank);
};

}  // namespace plait
