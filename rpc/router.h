// Carries packets between workers, by their numbers.
//
// A job of fixed size has one transport. Otherwise each change of members brings a new one, which
// takes all packets from then on. The old ones are read until they are drained (transport.h), so
// no packet is lost or sent twice, and no call waits for a change.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "plait/mutex.hpp"
#include "rpc/transport.h"

namespace plait::rpc::detail {

// A group for a transport, and the number of the worker at each of its ranks.
struct Route {
  Group group;
  std::vector<int32_t> workers;
};

class Router {
 public:
  // `notify` says that Process has work.
  Router(Route route, std::function<void()> notify);
  // For a job of fixed size, whose workers' numbers are their ranks.
  Router(Group group, std::function<void()> notify);
  ~Router();

  // As for Switch.
  void Start(std::vector<Route> skipped = {});
  // Drops a packet for a worker that is no member. Throws as Transport::Send does.
  void Send(int32_t worker, Packet packet);
  void Interrupt();
  // This worker is cut off from all.
  void Abort(const char* reason);
  // For a job of fixed size.
  Transport& only_transport() { return *only_transport_; }

  // One thread at a time calls the rest.
  void Process(Transport::Listener& listener);
  bool Wait(uint64_t milliseconds);
  // Sends over `route` from now on. Any of the `skipped` routes may be in use by some other worker,
  // or may lack some of its members, so they are only drained.
  void Switch(Route route, std::vector<Route> skipped);
  size_t routes() const { return channels_.size(); }

 private:
  struct Channel;

  std::shared_ptr<Channel> Lend(Channel& channel);
  std::shared_ptr<Channel> current() const;

  const std::function<void()> notify_;
  Transport* only_transport_ = nullptr;  // Spares a job of fixed size the lock and the loan.
  mutable Mutex mutex_;
  // A loan: once its last copy is gone, nothing more is sent on that channel.
  std::shared_ptr<Channel> current_ PLAIT_GUARDED_BY(mutex_);
  // The last is the current one. Destroying them runs callbacks, which use the members above.
  std::list<std::shared_ptr<Channel>> channels_;
};

}  // namespace plait::rpc::detail
