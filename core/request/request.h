// One operation of the user's, from when it is accepted until it is complete.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/device/device_op.h"
#include "core/executor/fault.h"
#include "core/membership/event_log.h"
#include "core/operation/fingerprint.h"
#include "core/operation/task.h"
#include "core/request/intrusive_list.h"

namespace plait::core {

// Only Requests::Move changes a request's state. docs/architecture.md draws the transitions.
enum class State : uint8_t {
  kNew,       // Accepted, and not yet scheduled.
  kQueued,    // Behind others that must go first.
  kPosted,    // A transport has the request's own task.
  kRunning,   // The group's executor runs it: the mismatch check, and perhaps an algorithm.
  kOnDevice,  // A send or receive of device memory, which its DeviceOp runs.
  kReturned,  // Whatever ran it has reported success or a `fault`.
  kFaulted,   // The fault may be a symptom of trouble elsewhere, and awaits its cause.
  kFailing,   // It has a `failure`, and waits until nothing touches its buffers.
  kCallback,  // It has its result, and waits for its callback to run.
  kComplete,  // The engine never touches it again.
};

struct AmongPending;
struct AmongSameState;

// The engine's lock guards it until it is complete.
struct Request : Task,
                 ListNode<AmongPending>,
                 ListNode<AmongSameState>,
                 std::enable_shared_from_this<Request> {
  static constexpr size_t kNoDeadline = SIZE_MAX;
  static constexpr plait_result kBlankResult{sizeof(plait_result), PLAIT_COMPLETE};

  static Request& Of(const plait_task& view) { return static_cast<Request&>(Task::Of(&view)); }

  bool complete() const { return visible_state.load(std::memory_order_acquire) == PLAIT_COMPLETE; }
  bool collective() const { return IsCollective(view.kind); }
  // A device plugin has one sequence of operations, so its sends and receives fail with the
  // collectives.
  bool fails_with_collectives() const { return collective() || form == Form::kOnDevice; }
  uint64_t room() const { return view.count * view.element_bytes; }
  bool truncated() const { return result.bytes > room(); }
  Call call() const { return Unpack(fingerprint); }
  // Where the request stands, as the API gives it. Needs no lock. `out` may be null.
  plait_status Report(plait_result* out, plait_state goal = PLAIT_COMPLETE) const;

  State state = State::kNew;
  std::atomic<plait_state> visible_state = PLAIT_ACCEPTED;
  plait_result result = kBlankResult;
  std::string message;

  // What was asked for.
  Form form = Form::kOnHost;
  plait_fingerprint fingerprint;
  std::vector<uint64_t> layout;  // The counts and offsets that `view` points to.
  std::unique_ptr<DeviceOp> device_op;
  uint64_t timeout_ms;
  plait_callback callback = nullptr;
  void* callback_context;
  Time posted;

  // For Requests.
  size_t deadline_index = kNoDeadline;
  std::shared_ptr<Request> keep_alive;  // Null in a blocking call.

  // For the Scheduler.
  bool joins_previous = false;  // It must reach the plugin in one batch with the one before it.
  bool blocks_queue = false;

  // For the failure policy.
  std::optional<Fault> fault;
  Time cause_deadline;  // After this, the fault itself is reported.
  Time drain_deadline = kNever;
  std::optional<Cause> failure;
  int lost_peer = -1;  // In a receive from any source: the rank whose loss `failure` reports.
};

// Throws unless Report can write to it.
void CheckResult(const plait_result* result);

}  // namespace plait::core
