#include "core/engine/transports.h"

#include <new>
#include <utility>

#include "core/text/text.h"

namespace plait::core {
namespace {

// Polling a transport that has no task costs a small call's latency, so it is done rarely.
constexpr int kPollsPerIdlePoll = 256;

}  // namespace

void Transports::Adopt(Lane lane, const plait_plugin& plugin, plait_transport* transport) {
  lanes_[lane] = {&plugin, transport};
  several_ |= lane != kMain;
  if (plugin.extension == nullptr) return;
  const auto* shm = static_cast<const ShmExtension*>(plugin.extension(ShmExtension::kName));
  if (shm != nullptr && shm->open == plugin.open) extensions_[lane] = shm;
}

void Transports::Connect(int rank, const Topology* hosts) {
  hosts_ = hosts;
  if (hosts != nullptr) {
    if (ShmOf(kLocal) == nullptr) {
      Fail(PLAIT_ERROR_UNAVAILABLE,
           "the plugin shm is not this Plait's own; install them together");
    }
    const plait_plugin& remote = *lanes_[kMain].plugin;
    const bool two_sources = hosts->count() > 1 && hosts->local_size() > 1 &&
                             (remote.capabilities & PLAIT_CAPABILITY_ANY_SOURCE) != 0;
    // A plugin that cannot give a receive back must see every message that might match it.
    users_local_ = hosts->local_size() > 1 && (!two_sources || remote.cancel != nullptr);
    if (two_sources && users_local_) {
      any_source_ = std::make_shared<AnySource>(lanes_[users_local_lane()], lanes_[kMain]);
    }
    for (const Lane lane : {kLocal, kLocalTransfers}) {
      if (!lanes_[lane]) continue;
      ShmOf(lane)->join_group(lanes_[lane].transport, hosts->members(hosts->own()),
                              any_source_ ? AnySource::Claim : nullptr);
    }
  }
  if (const Lane lane = collectives_shm_lane(); ShmOf(lane) != nullptr) {
    last_finished_ = &ShmOf(lane)->last_finished(lanes_[lane].transport, rank);
  }
}

void Transports::Close() {
  if (any_source_) any_source_->Sweep();
  last_finished_ = nullptr;
  for (const OpenTransport& lane : std::exchange(lanes_, {})) {
    if (lane) lane.plugin->close(lane.transport);
  }
}

void Transports::CloseAtExit(Load busy) {
  for (const Lane lane : {kMain, kCollectives}) {
    if (lanes_[lane] && !Loaded(lane, busy)) lanes_[lane].plugin->close(lanes_[lane].transport);
  }
  abandoned_ = std::exchange(lanes_, {});
}

bool Transports::Loaded(int lane, Load load) const {
  if (!lanes_[lane]) return false;
  if (lane == kMain) return load.transfers || (load.collective && !apart());
  return (load.collective && lane != kLocalTransfers) ||
         (load.local_transfers && lane == users_local_lane());
}

bool Transports::NeedsIdleProgress(int lane) const {
  return lanes_[lane] && (lanes_[lane].plugin->needs & PLAIT_NEEDS_IDLE_PROGRESS) != 0;
}

bool Transports::needs_idle_progress() const { return NeedsIdleProgress(kMain); }

// The plugin gets its tasks in their order, and in one call unless they have tags.
void Transports::PostByHost(std::span<const plait_task* const> tasks) {
  try {
    remote_.reserve(tasks.size());
  } catch (const std::bad_alloc&) {
    for (const plait_task* task : tasks) FailForMemory(*task);
    return;
  }
  const auto post_remote = [&] {
    if (remote_.empty()) return;
    const OpenTransport& lane = lanes_[LaneOf(*remote_.front())];
    lane.plugin->post(lane.transport, remote_.data(), remote_.size());
    remote_.clear();
  };
  for (const plait_task* task : tasks) {
    if (GoesToBoth(*task)) {
      post_remote();
      any_source_->Post(*task);
    } else if (const Lane lane = LaneOf(*task); lane >= kLocal) {
      lanes_[lane].Post(*task);
    } else {
      remote_.push_back(task);
    }
  }
  post_remote();
}

bool Transports::ProgressSeveral(Load load) {
  if (any_source_) any_source_->Sweep();
  const bool idle_too =
      --polls_until_idle_lanes_ < 0 || !(load.transfers || load.local_transfers || load.collective);
  if (idle_too) polls_until_idle_lanes_ = kPollsPerIdlePoll;
  bool moved = false;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (Loaded(lane, load) || (idle_too && NeedsIdleProgress(lane))) {
      moved |= lanes_[lane].plugin->progress(lanes_[lane].transport) != 0;
    }
  }
  return moved;
}

Transports::Armed Transports::Arm(Load load, Descriptors& descriptors) {
  // Any of them may be why the sleep ends, or never begins.
  polls_until_idle_lanes_ = 0;
  descriptors.fill(-1);
  Armed armed = Armed::kYes;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!Loaded(lane, load) && !NeedsIdleProgress(lane)) continue;
    if (lanes_[lane].plugin->arm == nullptr) {
      if (armed == Armed::kYes) armed = Armed::kMustPoll;
      continue;
    }
    descriptors[lane] = lanes_[lane].plugin->arm(lanes_[lane].transport);
    if (descriptors[lane] < 0) armed = Armed::kHasWork;
  }
  return armed;
}

int64_t Transports::LastFinished(int rank) const {
  if (last_finished_ == nullptr || (hosts_ != nullptr && !IsLocal(rank))) return 0;
  const Lane lane = collectives_shm_lane();
  return ShmOf(lane)->last_finished(lanes_[lane].transport, rank).load(std::memory_order_acquire);
}

bool Transports::Cancel(const plait_task& task) {
  if (GoesToBoth(task)) {
    AnySource::Cancel(task);
    return true;
  }
  const OpenTransport& lane = lanes_[LaneOf(task)];
  if (lane.plugin->cancel == nullptr) return false;
  lane.plugin->cancel(lane.transport, &task);
  return true;
}

bool Transports::AbortCollectives() {
  for (const OpenTransport& lane : {lanes_[kCollectives], lanes_[kLocal]}) {
    if (lane) lane.plugin->abort(lane.transport);
  }
  return apart();
}

void Transports::FailPeer(int peer) {
  const OpenTransport& lane = lanes_[UsersLane(peer)];
  lane.plugin->fail_peer(lane.transport, peer);
}

bool Transports::EndPeer(int peer) {
  const Lane lane = UsersLane(peer);
  if (ShmOf(lane) == nullptr) return false;
  ShmOf(lane)->end_peer(lanes_[lane].transport, peer, kAnnouncementChannel);
  return true;
}

void Transports::Abort() const {
  for (const OpenTransport& lane : lanes_) {
    if (lane) lane.plugin->abort(lane.transport);
  }
}

}  // namespace plait::core
