// Serves a store over TCP, on a thread of its own.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "core/net/hub.h"
#include "core/store/table.h"

namespace plait::core {

class TcpServer final : public Hub {
 public:
  // Callers in one process that ask for the same address share a server.
  static std::shared_ptr<TcpServer> Serve(const HostPort& name, const StoreSettings& settings);

  TcpServer(const Address& address, const Secret& secret);
  ~TcpServer() { Stop(); }

  std::vector<AuthFailure> auth_failures();

 private:
  struct Waiter {
    std::string key;
    Time deadline;
  };

  void OnFrame(LinkId link, std::string_view frame) override PLAIT_REQUIRES(mutex);
  void OnClose(LinkId id, const Link& link) override PLAIT_REQUIRES(mutex);
  Time OnTick(Time now) override PLAIT_REQUIRES(mutex);

  Table table_ PLAIT_GUARDED_BY(mutex);
  std::map<LinkId, Waiter> waiters_ PLAIT_GUARDED_BY(mutex);
  std::deque<AuthFailure> auth_failures_ PLAIT_GUARDED_BY(mutex);
};

}  // namespace plait::core
