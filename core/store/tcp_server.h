// Serves a store over TCP, on a thread of its own.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "core/net/hub.h"
#include "core/store/table.h"

namespace plait::core {

class TcpServer final : Hub::Handler {
 public:
  // Those who ask for the same address in one process share a server.
  static std::shared_ptr<TcpServer> Serve(const HostPort& name, const StoreSettings& settings);

  TcpServer(const Address& address, const Secret& secret);
  ~TcpServer() { hub_.Stop(); }

  const Address& address() const { return hub_.address(); }
  std::vector<Refusal> refusals();

 private:
  struct Waiter {
    std::string key;
    Time deadline;
  };

  void OnFrame(LinkId link, std::string_view frame) override;
  void OnEnd(LinkId id, const Link& link) override;
  Time OnTick(Time now) override;

  Table table_;
  std::map<LinkId, Waiter> waiters_;
  std::deque<Refusal> refusals_;
  Hub hub_;
};

}  // namespace plait::core
