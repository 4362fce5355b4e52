// One operation of the user's, from when it is accepted until it is complete.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/algorithms/context.h"
#include "core/device/work.h"
#include "core/membership/event_log.h"
#include "core/operation/fingerprint.h"

namespace plait::core {

struct Request;
// Transfers within this rank that wait for their other half, by kind and tag, and then oldest
// first.
using SelfTransfers = std::multimap<std::pair<plait_kind, uint32_t>, Request*>;

// The engine's lock guards it until it is complete. After that, the engine never touches it.
struct Request : Task, std::enable_shared_from_this<Request> {
  enum class Stage : uint8_t {
    kNew,
    kQueued,      // Behind others that must go first.
    kWithPlugin,  // As its own task.
    kInRoutine,   // The engine's context is running it.
    kWithSelf,    // A transfer within this rank, waiting for its other half.
    kWithDevice,  // Only its work is left.
    kReturned,    // Its buffers are free.
  };

  static constexpr size_t kNoIndex = SIZE_MAX;
  static constexpr plait_result kBlankResult{sizeof(plait_result), PLAIT_COMPLETE};

  bool reached(plait_state goal) const { return state.load(std::memory_order_acquire) >= goal; }
  bool complete() const { return reached(PLAIT_COMPLETE); }
  bool collective() const { return !IsPointToPoint(view.kind); }
  // A device plugin has one stream of operations, so its transfers fail with the collectives.
  bool fails_with_collectives() const { return collective() || form == Form::kOnDevice; }
  uint64_t room() const { return view.count * view.element_bytes; }
  bool truncated() const { return result.bytes > room(); }
  Call call() const { return Unpack(fingerprint); }

  std::atomic<plait_state> state = PLAIT_ACCEPTED;
  plait_result result = kBlankResult;
  std::string message;

  Form form = Form::kOnHost;
  plait_fingerprint fingerprint;
  std::vector<uint64_t> layout;
  uint64_t timeout_ms;
  plait_callback callback;
  void* callback_context;

  Stage stage = Stage::kNew;
  bool joins_previous = false;  // It must reach the plugin together with the one queued before it.
  std::unique_ptr<Work> work;   // Only on device memory.
  bool work_is_out = false;     // With the lane or the relay.
  bool confirming = false;      // A transfer that has left the lane for the relay.
  bool holds_queue = false;
  Time posted;
  size_t deadline_index = kNoIndex;    // Until it is overdue or finished.
  SelfTransfers::iterator self_entry;  // While it is kWithSelf and not doomed.
  // What the plugin reported. A lost peer may be a mere symptom, so its cause is awaited a while.
  std::optional<Fault> fault;
  Time explain_by;
  Time drain_until = kNever;
  // Why the core is ending it.
  std::optional<Cause> doom;
  int lost_peer = -1;  // Whose loss it reports, if it is a receive from any source.

  std::shared_ptr<Request> keep_alive;  // Null in a blocking call.
  Request* previous = nullptr;
  Request* next = nullptr;
  Request* previous_doomed = nullptr;
  Request* next_doomed = nullptr;
  Request* next_in_line = nullptr;
};

// Of a collective without variable counts.
inline bool IsEmpty(const plait_task& task) {
  return task.count == 0 && task.kind != PLAIT_BARRIER;
}

// First in, first out. A request is in one line at a time.
class RequestLine {
 public:
  bool empty() const { return first_ == nullptr; }
  Request& front() const { return *first_; }
  void Push(Request& request) {
    request.next_in_line = nullptr;
    (first_ == nullptr ? first_ : last_->next_in_line) = &request;
    last_ = &request;
  }
  Request& Pop() { return *std::exchange(first_, first_->next_in_line); }

 private:
  Request* first_ = nullptr;
  Request* last_ = nullptr;
};

}  // namespace plait::core
