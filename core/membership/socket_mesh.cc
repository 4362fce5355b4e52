#include "core/membership/socket_mesh.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "core/net/wire.h"
#include "core/os/process.h"
#include "core/settings/settings.h"

namespace plait::core {

// The process may live on in a group that has grown. A peer that misses its goodbye must not take
// this for its death, and so for leave to go on alone.
SocketMesh::~SocketMesh() {
  {
    const MutexLock lock(mutex);
    for (const auto& [rank, peer] : peers_) HideExitFrom(rank);
  }
  Stop();
}

void SocketMesh::Start(const Job& job, int rank, const Secret& secret) {
  rank_ = rank;
  job_ = job;
  host_ = address().host_port().host;
  Hub::Start(MeshCredentials(job.id, secret));
}

bool SocketMesh::IsConnected(int rank) const {
  const auto peer = peers_.find(rank);
  return peer != peers_.end() && !peer->second.links.empty();
}

bool SocketMesh::HasAnswered(int rank) const {
  const auto peer = peers_.find(rank);
  return peer != peers_.end() && peer->second.has_answered;
}

bool SocketMesh::CanProveDeath(int rank) const {
  return HasAnswered(rank) &&
         (!peers_.at(rank).over_tcp || peers_.at(rank).liveness.sentinels_up());
}

void SocketMesh::HideExitFrom(int rank) {
  exit_hidden_from_.insert(rank);
  const auto peer = peers_.find(rank);
  if (peer == peers_.end()) return;
  for (const LinkId sentinel : peer->second.sentinels) {
    if (const Link* const link = Find(sentinel)) link->ResetOnClose(false);
  }
}

void SocketMesh::Watch(int rank) {
  assert(rank >= 0 && rank < std::ssize(job_.addresses));
  if (peers_.try_emplace(rank).second) AddLink(rank, DialPeer(rank));
}

void SocketMesh::Send(int rank, uint64_t group, std::string_view message) {
  Watch(rank);
  Peer& peer = peers_[rank];
  // An unreachable peer may yet dial in, and must then miss nothing.
  if (peer.reported == PeerState::kDead) return;
  const std::string& frame = peer.outbox.Add(Cat(
      Encode(Frame::kMessage, peer.inbox.TakeAcknowledgement(), peer.outbox.next_number(), group),
      message));
  if (!peer.links.empty()) SendFrame(peer.links.front(), frame);
}

void SocketMesh::AddLink(int rank, LinkId link, bool is_redial) {
  Peer& peer = peers_[rank];
  links_[link] = {rank};
  peer.links.push_back(link);
  peer.redial_at = kNever;
  SendFrame(link, Encode(Frame::kHello, rank_, is_redial));
  if (peer.links.size() == 1) Resend(peer);
}

// Called when messages move to another of the peer's links.
void SocketMesh::Resend(const Peer& peer) {
  for (const std::string& frame : peer.outbox.unacknowledged())
    SendFrame(peer.links.front(), frame);
}

void SocketMesh::AddSentinel(int rank, Sentinel sentinel, LinkId link) {
  // The dialer replaces a sentinel only once it has closed on that side, so the old one is useless.
  const LinkId old = std::exchange(peers_[rank].sentinels[static_cast<size_t>(sentinel)], link);
  if (links_.erase(old) != 0) Drop(old);
  links_[link] = {rank, sentinel};
  Find(link)->ResetOnClose(sentinel == Sentinel::kResets && !exit_hidden_from_.contains(rank));
  SendFrame(link, Encode(Frame::kSentinel, rank_, sentinel));
}

void SocketMesh::OnFrame(LinkId link, std::string_view frame) {
  Reader reader(frame);
  const auto type = reader.Number<Frame>();
  if (type == Frame::kHello || type == Frame::kSentinel) {
    const int rank = reader.Index(std::ssize(job_.addresses));
    return type == Frame::kHello
               ? OnHello(link, rank, reader.Number<bool>())
               : OnSentinel(link, rank, kSentinels[reader.Index(kSentinels.size())]);
  }
  const auto info = links_.find(link);
  if (info == links_.end() || info->second.sentinel) Reader::Malformed();
  const int sender = info->second.rank;
  Peer& peer = peers_[sender];
  peer.outbox.Acknowledge(reader.Number());
  if (type != Frame::kMessage || !peer.inbox.Accept(reader.Number(), frame.size())) return;
  if (peer.inbox.owes_acknowledgement()) {
    SendFrame(link, Encode(Frame::kAcknowledgement, peer.inbox.TakeAcknowledgement()));
  }
  const uint64_t group = reader.Number();
  Deliver(sender, group, reader.rest());
}

void SocketMesh::OnHello(LinkId link, int rank, bool is_redial) {
  if (!links_.contains(link)) AddLink(rank, link);
  LinkInfo& info = links_[link];
  if (info.rank != rank || info.sentinel) Reader::Malformed();
  info.answered = true;
  Peer& peer = peers_[rank];
  // The link that the peer lost may still look open from here.
  if (is_redial && peer.links.front() != link) {
    std::iter_swap(peer.links.begin(), std::ranges::find(peer.links, link));
    Resend(peer);
  }
  peer.has_answered = true;
  peer.over_tcp = Find(link)->kind() != LinkKind::kUnix;
  peer.liveness.OnAnswer();
  needs_update_.insert(rank);
}

void SocketMesh::OnSentinel(LinkId link, int rank, Sentinel sentinel) {
  if (!links_.contains(link)) {
    // The peer has had an answer on another link, so it is known.
    if (!peers_.contains(rank)) Reader::Malformed();
    AddSentinel(rank, sentinel, link);
  }
  LinkInfo& info = links_[link];
  if (info.rank != rank || info.sentinel != sentinel) Reader::Malformed();
  info.answered = true;
  peers_[rank].liveness.OnSentinelUp(sentinel);
}

void SocketMesh::OnClose(LinkId id, const Link& link) {
  const auto node = links_.extract(id);
  if (node.empty()) return;
  const auto [rank, sentinel, answered] = node.mapped();
  Peer& peer = peers_[rank];
  const Time now = Clock::now();
  needs_update_.insert(rank);
  if (sentinel) {
    peer.sentinels[static_cast<size_t>(*sentinel)] = 0;
    peer.sentinel_pause =
        std::clamp(answered ? 0ns : 2 * peer.sentinel_pause, kMinSentinelPause, kMaxSentinelPause);
    peer.sentinels_at = now + peer.sentinel_pause;
    if (answered) peer.liveness.OnSentinelEnd(*sentinel, link.close_reason(), now);
    return;
  }
  const bool was_first = peer.links.front() == id;
  std::erase(peer.links, id);
  if (!peer.links.empty()) {
    // A dying peer's goodbye may still be on its other link, so decide nothing yet. But that link
    // may have broken long ago, which only sending on it shows.
    SendFrame(peer.links.front(),
              Encode(Frame::kAcknowledgement, peer.inbox.TakeAcknowledgement()));
    if (was_first) Resend(peer);
    return;
  }
  // Ranks of one host listen on one address, unless they are told otherwise.
  const Address theirs = Address::Parse(job_.addresses[rank]);
  const bool own_host = theirs.loopback() || theirs.host_port().host == host_;
  peer.liveness.OnLinkEnd(link.close_reason(), {answered, link.kind() == LinkKind::kUnix, own_host},
                          now);
  peer.redial_at = now + peer.liveness.redial_pause();
  peer.why_lost = Cat("at ", job_.addresses[rank], " ", link.Explain());
  if (answered && link.kind() != LinkKind::kUnix) {
    Debug(Cat("the control connection to rank ", rank, " broke; dialing again"));
  }
}

// Reports a change in the peer's state, and dials what is missing. Returns when to run next.
Time SocketMesh::UpdatePeer(int rank, Peer& peer, Time now) {
  const bool dial_accepted = std::ranges::any_of(peer.links, [&](LinkId id) PLAIT_REQUIRES(mutex) {
    return !links_[id].answered && Find(id)->connected();
  });
  if (const PeerState state = peer.liveness.Decide(now, dial_accepted); state != peer.reported) {
    peer.reported = state;
    ReportLoss(rank, state, peer.why_lost);
  }
  const Time decision = peer.liveness.next_decision(now);
  if (peer.reported != PeerState::kAlive) return decision;
  if (now >= peer.redial_at) AddLink(rank, DialPeer(rank), /*is_redial=*/true);

  const bool answers = std::ranges::any_of(
      peer.links, [&](LinkId id) PLAIT_REQUIRES(mutex) { return links_[id].answered; });
  const bool lacks_sentinel = std::ranges::count(peer.sentinels, LinkId{0}) != 0;
  if (!answers || !peer.over_tcp || rank < rank_ || !lacks_sentinel) {
    return std::min(decision, peer.redial_at);
  }
  if (now < peer.sentinels_at) return std::min(decision, peer.sentinels_at);
  for (const Sentinel sentinel : kSentinels) {
    if (peer.sentinels[static_cast<size_t>(sentinel)] != 0) continue;
    AddSentinel(rank, sentinel, DialPeer(rank));
  }
  return decision;
}

Time SocketMesh::OnTick(Time now) {
  Time wake = kNever;
  for (const int rank : std::set(needs_update_)) {
    const Time next = UpdatePeer(rank, peers_[rank], now);
    if (next == kNever) needs_update_.erase(rank);
    wake = std::min(wake, next);
  }
  return std::min(wake, TickChannels(now));
}

}  // namespace plait::core
