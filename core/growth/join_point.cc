#include "core/growth/join_point.h"

#include <algorithm>
#include <vector>

#include "core/rendezvous/join.h"
#include "core/settings/settings.h"

namespace plait::core {

void JoinPoint::Locate() {
  if (!url.tcp) {
    if (const std::optional<Address> route = RouteToJob(launch, store.get())) NoteServer(*route);
    return;
  }
  serve_at = AddressToServe(*url.tcp, ServesEverywhere(url, launch, secret));
  const std::vector<Address> named = Address::Resolve(*url.tcp);
  names_this_host = std::ranges::any_of(named, &Address::own);
  if (serve_at->loopback()) return;
  if (const std::vector<Address> outward = Address::Outward(); !outward.empty()) {
    NoteServer(outward.front());
  }
  for (const Address& each : named) {
    if (each.own() && !each.loopback() && !each.wildcard()) return NoteServer(each);
  }
}

std::shared_ptr<Store> JoinPoint::Open(uint64_t timeout_ms,
                                       const std::optional<Address>& at) const {
  if (store) return store;
  return OpenStore(at ? StoreUrl{at->host_port()} : url,
                   {.timeout_ms = timeout_ms, .dial_once = true, .secret = secret});
}

std::shared_ptr<Store> JoinPoint::Serve() const {
  return OpenTcpStore(serve_at->host_port(),
                      {.timeout_ms = kStoreDialTimeout / 1ms, .serve = true, .secret = secret});
}

std::string JoinPoint::ToString() const {
  if (store) return store->url().empty() ? "the caller's store" : store->url();
  return url.tcp ? "tcp://" + url.tcp->ToString() : "file://" + url.path;
}

}  // namespace plait::core
