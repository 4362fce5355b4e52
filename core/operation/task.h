// A task as the core holds it: the plugin's view, and whom to tell when the plugin is done.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "plait/plugin.h"

namespace plait::core {

struct Task;

class TaskOwner {
 public:
  // These are called from inside the plugin, so they must not call the plugin.
  virtual void OnComplete(Task& task, const plait_outcome& outcome) = 0;
  virtual void OnEnqueued(Task& /*task*/) {}
  virtual void OnFailing(Task& /*task*/, const plait_outcome& /*outcome*/) {}

 protected:
  ~TaskOwner() = default;
};

struct Task {
  static Task& Of(const plait_task* view) {
    return *reinterpret_cast<Task*>(const_cast<plait_task*>(view));
  }

  const plait_task* PrepareToPost(TaskOwner& new_owner) {
    owner = &new_owner;
    view.scratch = scratch.data();
    held = true;
    return &view;
  }
  void Complete(const plait_outcome& outcome) {
    held = false;
    owner->OnComplete(*this, outcome);
  }
  void FailForMemory() {
    Complete({.status = PLAIT_ERROR_LIMIT, .peer = -1, .message = "out of memory"});
  }

  plait_task view;  // First, for Of.
  TaskOwner* owner;
  bool held = false;  // A transport has it, and may touch its buffers.
  alignas(16) std::array<std::byte, PLAIT_TASK_SCRATCH_BYTES> scratch;
};

// Whatever tasks are posted to.
class Transport {
 public:
  virtual void Post(std::span<const plait_task* const> tasks) = 0;
  // Whether it runs this collective natively.
  virtual bool Supports(const plait_task& /*task*/) const { return false; }

 protected:
  ~Transport() = default;
};

constexpr uint32_t kUserChannel = 0;
constexpr uint32_t kCollectiveChannel = 1;
constexpr uint32_t kLocalChannel = 2;  // A two-level collective's steps within this host.
// The protocol of device/staging.h.
constexpr uint32_t kHeaderChannel = 3;
constexpr uint32_t kReadyToSendChannel = 4;
constexpr uint32_t kClearToSendChannel = 5;
constexpr uint32_t kDataChannel = 6;
// What the two sides of a device plugin's send and receive tell each other on the host.
constexpr uint32_t kConfirmationChannel = 7;
constexpr uint32_t kLengthChannel = 8;

}  // namespace plait::core
