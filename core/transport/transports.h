// The transports that one group has open for host memory, and which of them takes each task. Only
// Abort is thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/operation/task.h"
#include "core/operation/traits.h"
#include "core/topology/topology.h"
#include "core/transport/any_source.h"
#include "core/transport/loopback.h"
#include "core/transport/open_transport.h"
#include "core/transport/shm_extension.h"

namespace plait::core {

enum TransportRole : uint8_t {
  kMain,  // The backend's plugin. It takes whatever no other role does.
  // The same plugin again, if it has peer isolation. Most plugins can end a collective only by
  // cutting connections, which must spare the user's sends and receives.
  kCollectivesOnly,
  kLocal,              // shm among this host's ranks, in a two-level backend.
  kLocalPointToPoint,  // shm again, for the user's sends and receives, if there is peer isolation.
  kTransportRoles,
};

class Transports final : public Transport {
 public:
  // -1 where there is none.
  using Descriptors = std::array<int, kTransportRoles>;
  // Which tasks are pending, and so which transports need polling.
  struct Load {
    bool p2p;        // The user's sends and receives, in the main plugin.
    bool local_p2p;  // The same, in the shm of a two-level backend.
    bool collective;
  };
  enum class Armed : uint8_t { kYes, kHasWork, kMustPoll };

  void Adopt(TransportRole role, const OpenTransport& transport);
  // Once all are adopted. `hosts` is null unless the backend has two levels, and must outlive this.
  void Connect(int rank, const Topology* hosts);
  void Close();
  // Whether the core must close the plugin at exit, to deliver the sends that it buffers. shm
  // buffers none. A plugin from before ABI 1.2 may need its static objects to close, and those are
  // gone.
  bool closes_at_exit() const {
    return ShmOf(kMain) == nullptr && open_[kMain].plugin->abi_minor >= 2;
  }
  // Closes the plugin's transports that `busy` leaves without tasks, and forgets all.
  void CloseAtExit(Load busy);
  bool needs_idle_progress() const { return NeedsIdleProgress(kMain); }

  // The load of one request's task.
  Load LoadOf(const plait_task& task) const {
    if (IsCollective(task.kind)) return {.collective = true};
    if (!p2p_uses_shm_) return {.p2p = true};
    const bool local = IsLocal(task.peer);
    return {.p2p = !local, .local_p2p = local || task.peer == PLAIT_ANY_SOURCE};
  }
  // `change` is 1 for a new request, and -1 for one that has ended.
  void CountPending(const plait_task& task, int change) {
    const Load load = LoadOf(task);
    if (load.collective) pending_collectives_ += change;
    if (load.p2p) pending_p2p_ += change;
    if (load.local_p2p) pending_local_p2p_ += change;
  }
  Load load() const {
    return {pending_p2p_ != 0, pending_local_p2p_ != 0, pending_collectives_ != 0};
  }
  bool IsToSelf(const plait_task& task) const {
    return task.peer == rank_ && IsPointToPoint(task.kind);
  }
  Loopback& loopback() { return loopback_; }
  const AbiGate& gate() const { return open_[kMain].gate; }
  // Whether shm alone has the task, as the local level of two.
  bool StaysLocal(const plait_task& task) const { return IsShm(RoleOf(task)) && !GoesToBoth(task); }

  // The tasks are all sends and receives of the user's, or all of one collective and on one
  // channel. None is to this rank itself.
  void Post(std::span<const plait_task* const> tasks) override {
    if (hosts_ != nullptr) return PostByHost(tasks);
    open_[RoleOf(*tasks.front())].Post(tasks);
  }
  bool Supports(const plait_task& task) const override {
    return open_[RoleOf(task)].Supports(task);
  }
  bool Progress(Load load) {
    if (!several_) return open_[kMain].Progress();
    return ProgressSeveral(load);
  }
  // Prepares for sleep.
  Armed Arm(Descriptors& descriptors);

  // For the ranks of this host, which can read it even after this one has died.
  void PublishFinished(int64_t sequence) {
    if (last_finished_ != nullptr) last_finished_->store(sequence, std::memory_order_release);
  }
  // The last collective that a rank is known, through shm, to have finished. Otherwise 0.
  int64_t LastFinished(int rank) const;

  // Whether the task is now complete.
  bool TryCancel(const plait_task& task);
  // False if collectives share their transport with the user's sends and receives.
  bool AbortCollectives();
  void FailPeer(int peer);
  // As FailPeer, but keeps the messages that the peer sent whole. False unless shm has them.
  bool EndPeer(int peer);
  void Abort() const;

 private:
  static bool IsShm(TransportRole role) { return role == kLocal || role == kLocalPointToPoint; }
  bool IsLocal(int peer) const {
    return peer == PLAIT_ANY_SOURCE ? hosts_->count() == 1 : hosts_->HostOf(peer) == hosts_->own();
  }
  bool GoesToBoth(const plait_task& task) const {
    return any_source_ && task.kind == PLAIT_RECV && task.peer == PLAIT_ANY_SOURCE;
  }
  TransportRole PointToPointRole(int peer) const {
    return p2p_uses_shm_ && IsLocal(peer) ? local_p2p_role() : kMain;
  }
  TransportRole RoleOf(const plait_task& task) const {
    if (!several_) return kMain;
    if (task.channel == kLocalChannel) return kLocal;
    if (IsPointToPoint(task.kind)) {
      if (task.channel != kCollectiveChannel) return PointToPointRole(task.peer);
      if (hosts_ != nullptr && IsLocal(task.peer)) return kLocal;
    }
    return has_collectives_role() ? kCollectivesOnly : kMain;
  }
  bool has_collectives_role() const { return static_cast<bool>(open_[kCollectivesOnly]); }
  TransportRole local_p2p_role() const {
    return open_[kLocalPointToPoint] ? kLocalPointToPoint : kLocal;
  }
  TransportRole shm_collectives_role() const { return hosts_ != nullptr ? kLocal : kMain; }
  // Null unless the role's plugin is shm.
  const ShmExtension* ShmOf(TransportRole role) const { return extensions_[role]; }
  bool HasTasks(int role, Load load) const;
  bool NeedsIdleProgress(int role) const;
  [[gnu::noinline]] void PostByHost(std::span<const plait_task* const> tasks);
  bool ProgressSeveral(Load load);

  std::array<OpenTransport, kTransportRoles> open_{};
  // What the exit left open, kept within reach so that a leak checker does not report it.
  std::array<OpenTransport, kTransportRoles> abandoned_{};
  std::array<const ShmExtension*, kTransportRoles> extensions_{};
  Loopback loopback_;
  int rank_ = 0;
  int pending_p2p_ = 0;
  int pending_local_p2p_ = 0;
  int pending_collectives_ = 0;
  bool several_ = false;
  bool p2p_uses_shm_ = false;  // For peers on this host.
  int polls_until_idle_poll_ = 0;
  const Topology* hosts_ = nullptr;
  std::atomic<int64_t>* last_finished_ = nullptr;
  std::shared_ptr<AnySource> any_source_;  // Only where messages come by both levels.
  std::vector<const plait_task*> remote_;  // About to be posted together.
};

}  // namespace plait::core
