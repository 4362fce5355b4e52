#include "rpc/router.h"

#include <numeric>
#include <unordered_map>
#include <utility>

namespace plait::rpc::detail {
namespace {

Route RouteByRank(Group group) {
  std::vector<int32_t> ranks(group.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return {std::move(group), std::move(ranks)};
}

}  // namespace

// A transport, and the translation between its ranks and the workers' numbers.
struct Router::Channel final : Transport::Listener {
  Channel(Route route, const std::function<void()>& notify)
      : workers(std::move(route.workers)), transport(std::move(route.group), notify) {
    for (const int32_t worker : workers) ranks.emplace(worker, ranks.size());
  }

  void Deliver(int32_t peer, Packet packet) override {
    listener->Deliver(workers[peer], std::move(packet));
  }
  void OnPeerLost(int32_t peer, const Error& why) override {
    const bool is_harmless = is_skipped || transport.has_received_all(peer);
    if (!is_harmless || peer == transport.group().rank()) listener->OnPeerLost(workers[peer], why);
  }
  void DestroyOffPoller(std::shared_ptr<void> garbage) override {
    listener->DestroyOffPoller(std::move(garbage));
  }

  const std::vector<int32_t> workers;
  std::unordered_map<int32_t, int32_t> ranks;
  Transport::Listener* listener = nullptr;
  bool is_skipped = false;
  std::atomic<bool> is_lent = false;
  Transport transport;
};

Router::Router(Route route, std::function<void()> notify)
    : notify_(std::move(notify)), channels_{std::make_shared<Channel>(std::move(route), notify_)} {
  current_ = Lend(*channels_.back());
}

Router::Router(Group group, std::function<void()> notify)
    : Router(RouteByRank(std::move(group)), std::move(notify)) {
  only_transport_ = &channels_.back()->transport;
}

Router::~Router() {
  MutexLock lock(mutex_);
  const std::shared_ptr<Channel> last = std::move(current_);
  lock.unlock();
}

std::shared_ptr<Router::Channel> Router::Lend(Channel& channel) {
  channel.is_lent = true;
  return {&channel, [this](Channel* returned) {
            returned->is_lent = false;
            if (current()) notify_();
          }};
}

std::shared_ptr<Router::Channel> Router::current() const {
  const MutexLock lock(mutex_);
  return current_;
}

void Router::Start(std::vector<Route> skipped) {
  for (Route& each : skipped) {
    Channel& channel =
        *channels_.emplace_front(std::make_shared<Channel>(std::move(each), notify_));
    channel.is_skipped = true;
    channel.transport.Start();
  }
  Channel& newest = *channels_.back();
  for (const std::shared_ptr<Channel>& channel : channels_) {
    for (const auto& [worker, rank] : channel->ranks) {
      if (!newest.ranks.contains(worker)) channel->transport.Abandon(rank);
    }
  }
  newest.transport.Start();
}

void Router::Send(int32_t worker, Packet packet) {
  if (only_transport_ != nullptr) return only_transport_->Send(worker, std::move(packet));
  const std::shared_ptr<Channel> channel = current();
  const auto rank = channel->ranks.find(worker);
  if (rank != channel->ranks.end()) channel->transport.Send(rank->second, std::move(packet));
}

void Router::Interrupt() {
  if (only_transport_ != nullptr) return only_transport_->Interrupt();
  if (const std::shared_ptr<Channel> channel = current()) channel->transport.Interrupt();
}

void Router::Abort(const char* reason) {
  plait_group_abort(current()->transport.group().get(), reason);
}

bool Router::Wait(uint64_t milliseconds) { return channels_.back()->transport.Wait(milliseconds); }

void Router::Process(Transport::Listener& listener) {
  for (auto each = channels_.begin(); each != channels_.end();) {
    Channel& channel = **each;
    channel.listener = &listener;
    channel.transport.Process(channel);
    if (!channel.is_lent) channel.transport.EndSends();
    if (channel.transport.is_drained()) {
      listener.DestroyOffPoller(std::move(*each));
      each = channels_.erase(each);
    } else {
      ++each;
    }
  }
}

void Router::Switch(Route route, std::vector<Route> skipped) {
  channels_.push_back(std::make_shared<Channel>(std::move(route), notify_));
  std::shared_ptr<Channel> lent = Lend(*channels_.back());
  MutexLock lock(mutex_);
  current_.swap(lent);
  lock.unlock();
  Start(std::move(skipped));
}

}  // namespace plait::rpc::detail
