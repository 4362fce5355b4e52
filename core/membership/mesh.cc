#include "core/membership/mesh.h"

#include <algorithm>

#include "core/net/wire.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

// Before a sentinel is dialed again. It doubles while the dials fail.
constexpr Clock::duration kSentinelPause = 20ms;
constexpr Clock::duration kLongestSentinelPause = 5s;
// A message for an unknown group is kept, unless that group is among the last few to end.
constexpr size_t kRememberedGroups = 256;
constexpr size_t kMaxEarlyMessages = 65536;

}  // namespace

void Mesh::Start(const Job& job, int rank, const Secret& secret) {
  rank_ = rank;
  key_ = job.key;
  addresses_ = job.addresses;
  hub_.Start({Cat("mesh ", job.id), secret}, *this);
}

void Mesh::Attach(uint64_t group, Channel& channel) {
  channels_[group] = &channel;
  std::erase_if(early_, [&](const Early& early) {
    if (early.group != group) return false;
    try {
      channel.OnMessage(early.sender, early.message);
    } catch (const Error& error) {
      Debug(Cat("dropped a control message: ", error.what()));
    }
    return true;
  });
  for (const auto& [rank, peer] : peers_) {
    if (peer.reported != Fate::kAlive) channel.OnLoss(rank, peer.reported, peer.why_lost);
  }
}

void Mesh::Detach(uint64_t group, std::string farewell) {
  channels_.erase(group);
  detached_.push_back({group, std::move(farewell)});
  if (detached_.size() > kRememberedGroups) detached_.pop_front();
}

bool Mesh::Linked(int rank) const {
  const auto peer = peers_.find(rank);
  return peer != peers_.end() && !peer->second.links.empty();
}

bool Mesh::Met(int rank) const {
  const auto peer = peers_.find(rank);
  return peer != peers_.end() && peer->second.met;
}

bool Mesh::CanProveDeath(int rank) const {
  return Met(rank) && (!peers_.at(rank).over_tcp || peers_.at(rank).liveness.sentinels_up());
}

void Mesh::HideExitFrom(int rank) {
  exit_hidden_from_.insert(rank);
  const auto peer = peers_.find(rank);
  if (peer == peers_.end()) return;
  for (const LinkId sentinel : peer->second.sentinels) {
    if (const Link* const link = hub_.Find(sentinel)) link->ResetOnClose(false);
  }
}

LinkId Mesh::Dial(int rank) { return hub_.Dial(Address::Parse(addresses_[rank])); }

void Mesh::Watch(int rank) {
  if (peers_.try_emplace(rank).second) Adopt(rank, Dial(rank));
}

void Mesh::Send(int rank, uint64_t group, std::string_view message) {
  Watch(rank);
  Peer& peer = peers_[rank];
  // An unreachable peer may yet dial in, and must then miss nothing.
  if (peer.reported == Fate::kDead) return;
  const std::string& frame = peer.outbox.Add(Cat(
      Encode(Frame::kMessage, peer.inbox.TakeAcknowledgement(), peer.outbox.next_number(), group),
      message));
  if (!peer.links.empty()) hub_.Send(peer.links.front(), frame);
}

void Mesh::Adopt(int rank, LinkId link, bool is_redial) {
  Peer& peer = peers_[rank];
  links_[link] = {rank};
  peer.links.push_back(link);
  peer.redial_at = kNever;
  hub_.Send(link, Encode(Frame::kHello, rank_, is_redial));
  if (peer.links.size() == 1) Resend(peer);
}

// For when the first link has changed.
void Mesh::Resend(const Peer& peer) {
  for (const std::string& frame : peer.outbox.unacknowledged())
    hub_.Send(peer.links.front(), frame);
}

void Mesh::AdoptSentinel(int rank, Sentinel sentinel, LinkId link) {
  // The dialer replaces only one that has ended on its side.
  const LinkId old = std::exchange(peers_[rank].sentinels[static_cast<size_t>(sentinel)], link);
  if (links_.erase(old) != 0) hub_.Drop(old);
  links_[link] = {rank, sentinel};
  hub_.Find(link)->ResetOnClose(sentinel == Sentinel::kResets && !exit_hidden_from_.contains(rank));
  hub_.Send(link, Encode(Frame::kSentinel, rank_, sentinel));
}

void Mesh::OnFrame(LinkId link, std::string_view frame) {
  Reader reader(frame);
  const auto type = reader.Number<Frame>();
  if (type == Frame::kHello || type == Frame::kSentinel) {
    const int rank = reader.Index(std::ssize(addresses_));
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
    hub_.Send(link, Encode(Frame::kAcknowledgement, peer.inbox.TakeAcknowledgement()));
  }
  const uint64_t group = reader.Number();
  Deliver(sender, group, reader.rest());
}

void Mesh::OnHello(LinkId link, int rank, bool is_redial) {
  if (!links_.contains(link)) Adopt(rank, link);
  LinkInfo& info = links_[link];
  if (info.rank != rank || info.sentinel) Reader::Malformed();
  info.answered = true;
  Peer& peer = peers_[rank];
  // The link that the peer lost may still look open from here.
  if (is_redial && peer.links.front() != link) {
    std::iter_swap(peer.links.begin(), std::ranges::find(peer.links, link));
    Resend(peer);
  }
  peer.met = true;
  peer.over_tcp = hub_.Find(link)->reach() != Reach::kOwnUser;
  peer.liveness.OnAnswer();
  unsettled_.insert(rank);
}

void Mesh::OnSentinel(LinkId link, int rank, Sentinel sentinel) {
  if (!links_.contains(link)) {
    // The peer has had an answer on another link, so it is known.
    if (!peers_.contains(rank)) Reader::Malformed();
    AdoptSentinel(rank, sentinel, link);
  }
  LinkInfo& info = links_[link];
  if (info.rank != rank || info.sentinel != sentinel) Reader::Malformed();
  info.answered = true;
  peers_[rank].liveness.OnSentinelUp(sentinel);
}

void Mesh::Deliver(int sender, uint64_t group, std::string_view message) {
  if (const auto channel = channels_.find(group); channel != channels_.end()) {
    channel->second->OnMessage(sender, message);
  } else if (const auto ended = std::ranges::find(detached_, group, &Detached::group);
             ended != detached_.end()) {
    if (ended->answered.insert(sender).second) Send(sender, group, ended->farewell);
  } else {
    early_.push_back({group, sender, std::string(message)});
    if (early_.size() > kMaxEarlyMessages) early_.pop_front();
  }
}

void Mesh::OnEnd(LinkId id, const Link& link) {
  const auto node = links_.extract(id);
  if (node.empty()) return;
  const auto [rank, sentinel, answered] = node.mapped();
  Peer& peer = peers_[rank];
  const Time now = Clock::now();
  unsettled_.insert(rank);
  if (sentinel) {
    peer.sentinels[static_cast<size_t>(*sentinel)] = 0;
    peer.sentinel_pause =
        std::clamp(answered ? 0ns : 2 * peer.sentinel_pause, kSentinelPause, kLongestSentinelPause);
    peer.sentinels_at = now + peer.sentinel_pause;
    if (answered) peer.liveness.OnSentinelEnd(*sentinel, link.ending(), now);
    return;
  }
  const bool was_first = peer.links.front() == id;
  std::erase(peer.links, id);
  if (!peer.links.empty()) {
    // A dying peer's last words may still be on its other link. Or that is long broken, which only
    // sending on it shows.
    hub_.Send(peer.links.front(),
              Encode(Frame::kAcknowledgement, peer.inbox.TakeAcknowledgement()));
    if (was_first) Resend(peer);
    return;
  }
  // Ranks of one host listen on one address, unless they are told otherwise.
  const Address address = Address::Parse(addresses_[rank]);
  const bool own_host =
      address.loopback() || address.host_port().host == hub_.address().host_port().host;
  peer.liveness.OnLinkEnd(link.ending(), {answered, link.reach() == Reach::kOwnUser, own_host},
                          now);
  peer.redial_at = now + peer.liveness.redial_pause();
  peer.why_lost = Cat("at ", addresses_[rank], " ", link.Explain());
  if (answered && link.reach() != Reach::kOwnUser) {
    Debug(Cat("the control connection to rank ", rank, " broke; dialing again"));
  }
}

// Returns when it next needs to run.
Time Mesh::Tend(int rank, Peer& peer, Time now) {
  const bool dial_accepted = std::ranges::any_of(
      peer.links, [&](LinkId id) { return !links_[id].answered && hub_.Find(id)->connected(); });
  if (const Fate fate = peer.liveness.Decide(now, dial_accepted); fate != peer.reported) {
    peer.reported = fate;
    for (const auto& [group, channel] : channels_) channel->OnLoss(rank, fate, peer.why_lost);
  }
  const Time decision = peer.liveness.next_decision(now);
  if (peer.reported != Fate::kAlive) return decision;
  if (now >= peer.redial_at) Adopt(rank, Dial(rank), /*is_redial=*/true);

  const bool answers =
      std::ranges::any_of(peer.links, [&](LinkId id) { return links_[id].answered; });
  const bool lacks_sentinel = std::ranges::count(peer.sentinels, LinkId{0}) != 0;
  if (!answers || !peer.over_tcp || rank < rank_ || !lacks_sentinel) {
    return std::min(decision, peer.redial_at);
  }
  if (now < peer.sentinels_at) return std::min(decision, peer.sentinels_at);
  for (const Sentinel sentinel : kSentinels) {
    if (peer.sentinels[static_cast<size_t>(sentinel)] != 0) continue;
    AdoptSentinel(rank, sentinel, Dial(rank));
  }
  return decision;
}

Time Mesh::OnTick(Time now) {
  Time wake = kNever;
  for (const int rank : std::set(unsettled_)) {
    const Time next = Tend(rank, peers_[rank], now);
    if (next == kNever) unsettled_.erase(rank);
    wake = std::min(wake, next);
  }
  for (const auto& [group, channel] : channels_) wake = std::min(wake, channel->OnTick(now));
  return wake;
}

}  // namespace plait::core
