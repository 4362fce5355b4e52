// The control mesh as groups see it: ordered, reliable messages between the processes of a job, and
// news of peers that are lost. A world and all the groups made from it share one, until a group
// grows, and its `mutex` guards their memberships too. It needs neither the store nor a plugin.
// Here ranks are numbered within the job. This class routes messages to groups; SocketMesh carries
// them.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "core/membership/liveness.h"
#include "core/os/monitor.h"
#include "core/rendezvous/join.h"

namespace plait::core {

class Mesh : public virtual Monitor {
 public:
  // One group's end of the mesh. Called with the lock held.
  class Channel {
   public:
    virtual void OnMessage(int sender, std::string_view message) = 0;
    // A rank that was unreachable may later prove dead. `why` explains the former.
    virtual void OnLoss(int rank, PeerState state, const std::string& why) = 0;
    // Returns when it next wants to run.
    virtual Time OnTick(Time now) = 0;

   protected:
    ~Channel() = default;
  };

  virtual ~Mesh() = default;

  int rank() const { return rank_; }
  const Job& job() const { return job_; }
  // The IP address on which this process listens.
  const std::string& host() const { return host_; }

  // Also delivers the messages and losses that came before the call.
  void Attach(uint64_t group, Channel& channel) PLAIT_REQUIRES(mutex);
  // Any peer that still writes to the group gets `goodbye` in reply.
  void Detach(uint64_t group, std::string goodbye) PLAIT_REQUIRES(mutex);

  // Both connect to `rank` if need be, and from then on its loss is reported.
  virtual void Watch(int rank) PLAIT_REQUIRES(mutex) = 0;
  virtual void Send(int rank, uint64_t group, std::string_view message) PLAIT_REQUIRES(mutex) = 0;
  // Briefly waits for what was sent to leave this process.
  virtual void Flush(MutexLock& lock) PLAIT_REQUIRES(mutex) = 0;
  virtual bool IsConnected(int rank) const PLAIT_REQUIRES(mutex) = 0;
  virtual bool HasAnswered(int rank) const PLAIT_REQUIRES(mutex) = 0;
  // Whether this process would get proof, if `rank` died now.
  virtual bool CanProveDeath(int rank) const PLAIT_REQUIRES(mutex) = 0;
  // Denies `rank` the proof of this process's exit. A rank that is left out of a shrink may never
  // hear so, and would otherwise go on alone once the majority had exited.
  virtual void HideExitFrom(int rank) PLAIT_REQUIRES(mutex) = 0;

 protected:
  void Deliver(int sender, uint64_t group, std::string_view message) PLAIT_REQUIRES(mutex);
  void ReportLoss(int rank, PeerState state, const std::string& why) PLAIT_REQUIRES(mutex);
  Time TickChannels(Time now) PLAIT_REQUIRES(mutex);

  // Set before any group attaches.
  int rank_ = 0;
  Job job_{};
  std::string host_;

 private:
  struct Loss {
    PeerState state;
    std::string why;
  };
  struct EarlyMessage {
    uint64_t group;
    int sender;
    std::string message;
  };
  struct EndedGroup {
    uint64_t group;
    std::string goodbye;
    std::set<int> told{};
  };

  std::map<uint64_t, Channel*> channels_ PLAIT_GUARDED_BY(mutex);
  std::map<int, Loss> losses_ PLAIT_GUARDED_BY(mutex);
  std::deque<EarlyMessage> early_ PLAIT_GUARDED_BY(mutex);
  std::deque<EndedGroup> ended_ PLAIT_GUARDED_BY(mutex);
};

}  // namespace plait::core
