#include "core/transport/transports.h"

#include <new>
#include <utility>

#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {

void Transports::Adopt(TransportRole role, const OpenTransport& transport) {
  const plait_plugin& plugin = *transport.plugin;
  open_[role] = transport;
  several_ |= role != kMain;
  if (plugin.extension == nullptr) return;
  const auto* shm = static_cast<const ShmExtension*>(plugin.extension(ShmExtension::kName));
  if (shm != nullptr && shm->open == plugin.open) extensions_[role] = shm;
}

void Transports::Connect(int rank, const Topology* hosts) {
  rank_ = rank;
  hosts_ = hosts;
  if (hosts != nullptr) {
    // The two-level algorithms give shm any type and reduction.
    if (ShmOf(kLocal) == nullptr || open_[kLocal].gate.hidden_rows() != 0) {
      Fail(PLAIT_ERROR_UNAVAILABLE,
           "the plugin shm is not this Plait's own; install them together");
    }
    const plait_plugin& remote = *open_[kMain].plugin;
    const bool two_sources = hosts->count() > 1 && hosts->local_size() > 1 &&
                             (remote.capabilities & PLAIT_CAPABILITY_ANY_SOURCE) != 0;
    // A plugin that cannot give a receive back must see every message that might match it.
    p2p_uses_shm_ = hosts->local_size() > 1 && (!two_sources || remote.cancel != nullptr);
    if (two_sources && p2p_uses_shm_) {
      any_source_ = std::make_shared<AnySource>(open_[local_p2p_role()], open_[kMain]);
    }
    for (const TransportRole role : {kLocal, kLocalPointToPoint}) {
      if (!open_[role]) continue;
      ShmOf(role)->join_group(open_[role].transport, hosts->members(hosts->own()),
                              any_source_ ? AnySource::Claim : nullptr);
    }
  }
  if (const TransportRole role = shm_collectives_role(); ShmOf(role) != nullptr) {
    last_finished_ = &ShmOf(role)->last_finished(open_[role].transport, rank);
  }
}

void Transports::Close() {
  if (any_source_) any_source_->Sweep();
  last_finished_ = nullptr;
  for (const OpenTransport& open : std::exchange(open_, {})) {
    if (open) open.plugin->close(open.transport);
  }
}

void Transports::CloseAtExit(Load busy) {
  for (const TransportRole role : {kMain, kCollectivesOnly}) {
    if (open_[role] && !HasTasks(role, busy)) open_[role].plugin->close(open_[role].transport);
  }
  abandoned_ = std::exchange(open_, {});
}

bool Transports::HasTasks(int role, Load load) const {
  if (!open_[role]) return false;
  if (role == kMain) return load.p2p || (load.collective && !has_collectives_role());
  return (load.collective && role != kLocalPointToPoint) ||
         (load.local_p2p && role == local_p2p_role());
}

bool Transports::NeedsIdleProgress(int role) const {
  return open_[role] && (open_[role].plugin->needs & PLAIT_NEEDS_IDLE_PROGRESS) != 0;
}

// The plugin gets its tasks in their order, and in one call unless they have tags.
void Transports::PostByHost(std::span<const plait_task* const> tasks) {
  try {
    remote_.reserve(tasks.size());
  } catch (const std::bad_alloc&) {
    for (const plait_task* task : tasks) Task::Of(task).FailForMemory();
    return;
  }
  const auto post_remote = [&] {
    if (remote_.empty()) return;
    open_[RoleOf(*remote_.front())].Post(remote_);
    remote_.clear();
  };
  for (const plait_task* task : tasks) {
    if (GoesToBoth(*task)) {
      post_remote();
      any_source_->Post(*task);
    } else if (const TransportRole role = RoleOf(*task); IsShm(role)) {
      open_[role].Post(task);
    } else {
      remote_.push_back(task);
    }
  }
  post_remote();
}

bool Transports::ProgressSeveral(Load load) {
  if (any_source_) any_source_->Sweep();
  const bool idle_too =
      --polls_until_idle_poll_ < 0 || !(load.p2p || load.local_p2p || load.collective);
  if (idle_too) polls_until_idle_poll_ = kPollsPerIdlePoll;
  bool moved = false;
  for (int role = 0; role < kTransportRoles; ++role) {
    if (HasTasks(role, load) || (idle_too && NeedsIdleProgress(role))) {
      moved |= open_[role].Progress();
    }
  }
  return moved;
}

Transports::Armed Transports::Arm(Descriptors& descriptors) {
  // An idle transport may be what ends the sleep, so the next poll includes those.
  polls_until_idle_poll_ = 0;
  descriptors.fill(-1);
  Armed armed = Armed::kYes;
  for (int role = 0; role < kTransportRoles; ++role) {
    if (!HasTasks(role, load()) && !NeedsIdleProgress(role)) continue;
    if (open_[role].plugin->arm == nullptr) {
      if (armed == Armed::kYes) armed = Armed::kMustPoll;
      continue;
    }
    descriptors[role] = open_[role].plugin->arm(open_[role].transport);
    if (descriptors[role] < 0) armed = Armed::kHasWork;
  }
  return armed;
}

int64_t Transports::LastFinished(int rank) const {
  if (last_finished_ == nullptr || (hosts_ != nullptr && !IsLocal(rank))) return 0;
  const TransportRole role = shm_collectives_role();
  return ShmOf(role)->last_finished(open_[role].transport, rank).load(std::memory_order_acquire);
}

bool Transports::TryCancel(const plait_task& task) {
  if (IsToSelf(task)) {
    loopback_.Cancel(task);
  } else if (GoesToBoth(task)) {
    AnySource::Cancel(task);
  } else {
    open_[RoleOf(task)].Cancel(task);
  }
  return !Task::Of(&task).held;
}

bool Transports::AbortCollectives() {
  open_[kCollectivesOnly].Abort();
  open_[kLocal].Abort();
  return has_collectives_role();
}

void Transports::FailPeer(int peer) {
  const OpenTransport& open = open_[PointToPointRole(peer)];
  open.plugin->fail_peer(open.transport, peer);
}

bool Transports::EndPeer(int peer) {
  const TransportRole role = PointToPointRole(peer);
  if (ShmOf(role) == nullptr) return false;
  ShmOf(role)->end_peer(open_[role].transport, peer, kHeaderChannel);
  return true;
}

void Transports::Abort() const {
  for (const OpenTransport& open : open_) open.Abort();
}

}  // namespace plait::core
