#include "core/store/tcp_server.h"

#include <algorithm>

#include "core/os/per_process.h"
#include "core/settings/settings.h"
#include "core/store/tcp_protocol.h"

namespace plait::core {
namespace {

struct Servers {
  struct Entry {
    std::unique_ptr<TcpServer> server;
    int users = 0;
  };
  // Held while a server closes too, or the next one could find its port still in use.
  Mutex mutex;
  std::map<std::string, Entry> by_address PLAIT_GUARDED_BY(mutex);
};

}  // namespace

Address AddressToServe(const HostPort& name, bool everywhere) {
  const std::vector<Address> addresses = Address::Resolve(name);
  // Many hosts map their own name to loopback. What other hosts map it to cannot be known here.
  everywhere |= !name.literal() && std::ranges::any_of(addresses, &Address::loopback);
  // No address is this host's if the name is that of a Service or a NAT in front of it.
  const auto own = std::ranges::find_if(addresses, &Address::own);
  if (!everywhere && own != addresses.end()) return *own;
  return everywhere || !addresses.front().loopback() ? Address::Any(name.port) : addresses.front();
}

std::shared_ptr<TcpServer> TcpServer::Serve(const HostPort& name, const StoreSettings& settings) {
  RaiseDescriptorLimit();
  const Address address = AddressToServe(name, settings.serve_everywhere);
  Servers& servers = PerProcess<Servers>();
  MutexLock lock(servers.mutex);
  auto entry = servers.by_address.find(address.ToString());
  if (entry == servers.by_address.end()) {
    auto server = std::make_unique<TcpServer>(address, settings.secret);
    entry = servers.by_address.try_emplace(server->address().ToString()).first;
    entry->second.server = std::move(server);
  }
  ++entry->second.users;
  lock.unlock();
  return {entry->second.server.get(), [&servers, entry](TcpServer* /*server*/) {
            const MutexLock lock(servers.mutex);
            if (--entry->second.users == 0) servers.by_address.erase(entry);
          }};
}

TcpServer::TcpServer(const Address& address, const Secret& secret) : Hub(address) {
  Start(StoreCredentials(secret));
}

std::vector<AuthFailure> TcpServer::auth_failures() {
  const MutexLock lock(mutex);
  return {auth_failures_.begin(), auth_failures_.end()};
}

void TcpServer::OnClose(LinkId id, const Link& link) {
  waiters_.erase(id);
  if (auto failure = AuthFailure::Of(link)) auth_failures_.push_back(*std::move(failure));
  if (auth_failures_.size() > kRememberedAuthFailures) auth_failures_.pop_front();
}

void TcpServer::OnFrame(LinkId link, std::string_view frame) {
  const StoreRequest request = DecodeRequest(frame);
  if (request.verb == StoreRequest::Verb::kWait) {
    waiters_[link] = {std::string(request.key), After(request.timeout_ms)};
    return;
  }
  try {
    SendFrame(link, EncodeReply(table_.Apply(request)));
  } catch (const Error& error) {
    SendFrame(link, EncodeReply(error));
  }
}

Time TcpServer::OnTick(Time now) {
  Time wake = kNever;
  std::erase_if(waiters_, [&](const auto& item) PLAIT_REQUIRES(mutex) {
    const auto& [link, waiter] = item;
    const bool found = table_.Find(waiter.key).has_value();
    if (!found && now < waiter.deadline) {
      wake = std::min(wake, waiter.deadline);
      return false;
    }
    SendFrame(link, EncodeReply(StoreReply{found}));
    return true;
  });
  return wake;
}

}  // namespace plait::core
