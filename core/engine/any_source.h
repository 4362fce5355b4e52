// Receives from any source, in a group whose messages come by two transports: shm from this host,
// and a plugin from the others. The engine's lock guards it.
//
// Each receive is posted to both, so each transport keeps its own order of matching. The plugin
// matches freely. shm must first claim the receive, which succeeds only if the plugin cancels its
// copy. So only one of the two ever touches the buffer.
#pragma once

#include <deque>

#include "core/operation/task.h"

namespace plait::core {

struct OpenTransport {
  void Post(const plait_task& task) const {
    const plait_task* const pointer = &task;
    plugin->post(transport, &pointer, 1);
  }
  explicit operator bool() const { return plugin != nullptr; }

  const plait_plugin* plugin = nullptr;
  plait_transport* transport = nullptr;
};

// Completes a task for which there was no memory.
void FailForMemory(const plait_task& task);

class AnySource {
 public:
  AnySource(OpenTransport local, OpenTransport remote) : local_(local), remote_(remote) {}

  void Post(const plait_task& receive);
  static void Cancel(const plait_task& receive);
  // Takes back from shm the receives that have ended elsewhere. That cannot be done as they end,
  // since shm may be on the stack.
  void Sweep();
  // shm's ShmExtension::Claim.
  static bool Claim(const plait_task& local_copy);

 private:
  struct Receive final : TaskOwner {
    void OnComplete(Task& copy, const plait_outcome& outcome) override;
    void OnEnqueued(Task& /*task*/) override {}
    // Whether the receive is still pending, and the plugin no longer has it.
    bool WithdrawRemote();
    void Finish(const plait_outcome& outcome);

    AnySource* table = nullptr;
    Task* original = nullptr;  // Null once it is complete.
    Task local{};
    Task remote{};
    bool with_local = false;
    bool with_remote = false;
    bool withdrawing = false;
    bool claimed = false;     // shm has matched it.
    Receive* next = nullptr;  // Among the finished, or the free.
  };

  OpenTransport local_;
  OpenTransport remote_;
  std::deque<Receive> receives_;
  Receive* finished_ = nullptr;
  Receive* free_ = nullptr;
  // How many in a row shm has matched, or if negative, the plugin.
  int streak_ = 0;
};

}  // namespace plait::core
