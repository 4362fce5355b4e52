// The transports that one group has open. The engine's lock guards all but Abort.
//
// Most plugins can end a collective only by cutting connections. So that this spares the user's
// sends and receives, a plugin with peer isolation is opened a second time, for collectives alone.
// A two-level backend also has shm open among the ranks of this host, as many times as the plugin.
// Whatever stays on this host goes through shm.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/engine/any_source.h"
#include "core/engine/shm_extension.h"
#include "core/operation/task.h"
#include "core/topology/topology.h"

namespace plait::core {

class Transports {
 public:
  enum Lane : uint8_t { kMain, kCollectives, kLocal, kLocalTransfers, kLanes };
  // -1 where there is none.
  using Descriptors = std::array<int, kLanes>;
  static constexpr Descriptors kNoDescriptors{-1, -1, -1, -1};
  // What has tasks pending.
  struct Load {
    bool transfers;        // The user's, with the main plugin.
    bool local_transfers;  // The user's, with the shm of a two-level backend.
    bool collective;
  };
  enum class Armed : uint8_t { kYes, kHasWork, kMustPoll };

  void Adopt(Lane lane, const plait_plugin& plugin, plait_transport* transport);
  // Once all are adopted. `hosts` is null unless the backend has two levels, and must outlive this.
  void Connect(int rank, const Topology* hosts);
  void Close();
  // Whether closing may have sends left to deliver. What shm has sent needs nobody's help. A plugin
  // from before ABI 1.2 may need its static objects in order to close, and they are gone by then.
  bool closes_at_exit() const {
    return ShmOf(kMain) == nullptr && lanes_[kMain].plugin->abi_minor >= 2;
  }
  // Closes the plugin's transports that `busy` leaves without tasks, and forgets all.
  void CloseAtExit(Load busy);
  bool needs_idle_progress() const;

  // Of one of the user's transfers.
  Load LoadOf(int peer) const {
    if (!users_local_) return {.transfers = true};
    const bool local = IsLocal(peer);
    return {.transfers = !local, .local_transfers = local || peer == PLAIT_ANY_SOURCE};
  }
  // Whether shm alone has the task, as the local level of two.
  bool StaysLocal(const plait_task& task) const {
    return LaneOf(task) >= kLocal && !GoesToBoth(task);
  }

  // The tasks are all the user's transfers, or all of one collective and on one channel.
  void Post(std::span<const plait_task* const> tasks) {
    if (hosts_ != nullptr) return PostByHost(tasks);
    const OpenTransport& lane = lanes_[LaneOf(*tasks.front())];
    lane.plugin->post(lane.transport, tasks.data(), tasks.size());
  }
  bool Supports(const plait_task& task) const {
    const OpenTransport& lane = lanes_[LaneOf(task)];
    return lane.plugin->supports != nullptr && lane.plugin->supports(lane.transport, &task) != 0;
  }
  bool Progress(Load load) {
    if (!several_) return lanes_[kMain].plugin->progress(lanes_[kMain].transport) != 0;
    return ProgressSeveral(load);
  }
  Armed Arm(Load load, Descriptors& descriptors);

  // For the ranks of this host, which can read it even after this one has died.
  void PublishFinished(int64_t sequence) {
    if (last_finished_ != nullptr) last_finished_->store(sequence, std::memory_order_release);
  }
  // The last collective that a rank is known, through shm, to have finished. Otherwise 0.
  int64_t LastFinished(int rank) const;

  // False if the plugin has no way to.
  bool Cancel(const plait_task& task);
  // False if collectives share their transport with the user's transfers.
  bool AbortCollectives();
  void FailPeer(int peer);
  // As FailPeer, but keeps the messages that the peer sent whole. False unless shm has them.
  bool EndPeer(int peer);
  void Abort() const;

 private:
  bool IsLocal(int peer) const {
    return peer == PLAIT_ANY_SOURCE ? hosts_->count() == 1 : hosts_->HostOf(peer) == hosts_->own();
  }
  bool GoesToBoth(const plait_task& task) const {
    return any_source_ && task.kind == PLAIT_RECV && task.peer == PLAIT_ANY_SOURCE;
  }
  Lane UsersLane(int peer) const {
    return users_local_ && IsLocal(peer) ? users_local_lane() : kMain;
  }
  Lane LaneOf(const plait_task& task) const {
    if (!several_) return kMain;
    if (task.channel == kLocalChannel) return kLocal;
    if (task.kind >= PLAIT_SEND) {
      if (task.channel != kCollectiveChannel) return UsersLane(task.peer);
      if (hosts_ != nullptr && IsLocal(task.peer)) return kLocal;
    }
    return apart() ? kCollectives : kMain;
  }
  bool apart() const { return static_cast<bool>(lanes_[kCollectives]); }
  Lane users_local_lane() const { return lanes_[kLocalTransfers] ? kLocalTransfers : kLocal; }
  Lane collectives_shm_lane() const { return hosts_ != nullptr ? kLocal : kMain; }
  // Null unless the lane's plugin is shm.
  const ShmExtension* ShmOf(Lane lane) const { return extensions_[lane]; }
  bool Loaded(int lane, Load load) const;
  bool NeedsIdleProgress(int lane) const;
  [[gnu::noinline]] void PostByHost(std::span<const plait_task* const> tasks);
  bool ProgressSeveral(Load load);

  std::array<OpenTransport, kLanes> lanes_{};
  // What the exit left open, kept within reach so that a leak checker does not report it.
  std::array<OpenTransport, kLanes> abandoned_{};
  std::array<const ShmExtension*, kLanes> extensions_{};
  bool several_ = false;
  bool users_local_ = false;  // The user's transfers within this host go through shm.
  int polls_until_idle_lanes_ = 0;
  const Topology* hosts_ = nullptr;
  std::atomic<int64_t>* last_finished_ = nullptr;
  std::shared_ptr<AnySource> any_source_;  // Only where messages come by both levels.
  std::vector<const plait_task*> remote_;  // About to be posted together.
};

}  // namespace plait::core
