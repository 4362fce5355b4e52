#include "core/growth/join_point.h"

#include <algorithm>
#include <vector>

#include "core/rendezvous/join.h"

namespace plait::core {

std::shared_ptr<Store> JoinPoint::Open(uint64_t timeout_ms) const {
  return store ? store
               : OpenStore(url, {.timeout_ms = timeout_ms, .dial_once = true, .secret = secret});
}

std::shared_ptr<Store> JoinPoint::Serve(uint64_t timeout_ms) const {
  return OpenStore(url, {.timeout_ms = timeout_ms,
                         .serve = true,
                         .serve_everywhere = ServesEverywhere(url, launch, secret),
                         .secret = secret});
}

bool JoinPoint::IsOnThisHost() const {
  return std::ranges::any_of(Address::Resolve(*url.tcp), &Address::own);
}

bool JoinPoint::IsLoopbackOnly() const {
  return url.tcp->literal() && !ServesEverywhere(url, launch, secret) &&
         Address::Resolve(*url.tcp).front().loopback();
}

Address JoinPoint::NetworkHost() const {
  if (!last_host.empty()) return Address::OfInterface(last_host);
  const Address loopback = Address::OfInterface("127.0.0.1");
  if (!url.tcp) return RouteToJob(launch, store.get()).value_or(loopback);
  if (IsLoopbackOnly()) return loopback;
  for (const Address& named : Address::Resolve({url.tcp->host, 0})) {
    if (named.own() && !named.loopback() && !named.wildcard()) return named;
  }
  const std::vector<Address> outward = Address::Outward();
  return outward.empty() ? loopback : outward.front();
}

std::string JoinPoint::ToString() const {
  if (store) return store->url().empty() ? "the caller's store" : store->url();
  return url.tcp ? "tcp://" + url.tcp->ToString() : "file://" + url.path;
}

}  // namespace plait::core
