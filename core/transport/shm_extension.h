// What the core and shm ask of each other beyond plugin.h. The two ship together, so this is no
// public interface.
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

// The core's side, from plait_host's `extension`.
struct ShmHost {
  static constexpr const char* kName = "plait.private.shm_host.1";

  // A step of a reduction over a tree, for floats narrower than float32. As plait_reduce_kernel,
  // but input i is a partial result if bit i of `partials` is set, and so is the output unless
  // this is the `last` step. A partial result is a float32 for each element, in their order.
  using WideKernel = void (*)(const void* const* inputs, uint32_t input_count, uint32_t partials,
                              void* output, bool last, uint64_t count, uint32_t divisor,
                              double scale);

  // Null where partial results can keep their type: for other types, a minimum or a maximum.
  WideKernel (*wide_kernel)(plait_type type, plait_reduction reduction);
  // Says that a group has `ranks` on this host, and how many processors that leaves this one.
  // `contested` if another of the ranks may run on them.
  void (*note_share)(int ranks, double processors, bool contested);
  // How many threads the calling one may use for a collective. `wanted` is 0 for as many as fit.
  uint32_t (*threads)(uint32_t wanted);
  // As plait_thread_pool's `run`. All calls have the calling thread's floating-point mode.
  void (*run)(uint32_t count, void (*work)(void* argument, uint32_t index), void* argument);
};

}  // namespace plait
