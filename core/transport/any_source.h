// Receives from any source, in a group whose messages come by two transports: shm from this host,
// and a plugin from the others. Not thread-safe.
//
// Each receive is posted to both, so each transport keeps its own order of matching. The plugin
// matches freely. shm must first claim the receive, which succeeds only if the plugin cancels its
// copy. So only one of the two ever touches the buffer.
#pragma once

#include <deque>

#include "core/operation/task.h"
#include "core/transport/open_transport.h"

namespace plait::core {

class AnySource {
 public:
  AnySource(const OpenTransport& local, const OpenTransport& remote)
      : local_(local), remote_(remote) {}

  void Post(const plait_task& receive);
  static void Cancel(const plait_task& receive);
  // Cancels shm's copies of the receives that have ended. That cannot be done at the moment they
  // end, since the call may have come from inside shm.
  void Sweep();
  // shm's ShmExtension::Claim.
  static bool Claim(const plait_task& local_copy);

 private:
  struct Receive final : TaskOwner {
    void OnComplete(Task& copy, const plait_outcome& outcome) override;
    // Whether the receive is still pending, and the plugin no longer has it.
    bool CancelRemote();
    void Finish(const plait_outcome& outcome);

    AnySource* table = nullptr;
    Task* original = nullptr;  // Null once it is complete.
    Task local{};
    Task remote{};
    bool cancelling = false;
    bool claimed = false;     // shm has matched it.
    Receive* next = nullptr;  // Among the finished, or the free.
  };

  OpenTransport local_;
  OpenTransport remote_;
  std::deque<Receive> receives_;
  Receive* finished_ = nullptr;
  Receive* free_ = nullptr;
  // How many receives in a row shm has matched. Negative if it was the plugin.
  int streak_ = 0;
};

}  // namespace plait::core
