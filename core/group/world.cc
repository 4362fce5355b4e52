#include "core/group/world.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/membership/socket_mesh.h"
#include "core/os/process.h"
#include "core/rendezvous/join.h"

namespace plait::core {
namespace {

// Where the other ranks will find this one, if some prove to be on other hosts.
Address ListeningAddress(const GroupConfig& config, const Launch& launch, const Store* store) {
  const std::string_view interface = config.options.Text("interface");
  if (!interface.empty()) return Address::OfInterface(interface);
  if (store != nullptr) {
    if (const std::optional<Address> route = store->route()) return *route;
    const std::optional<std::string> host = MasterHost();
    try {
      if (host && launch.hosts != HostCount::kOne) return Address::RouteTo({*host, 0});
    } catch (const Error& error) {
      // The join finds the ranks' routes to each other.
      Debug(error.what());
    }
  }
  return Address::OfInterface("127.0.0.1");
}

std::shared_ptr<Store> OpenRendezvous(const StoreUrl& url, const std::string& name,
                                      const Launch& launch, const Secret& secret, Time deadline) {
  // Kubeflow, for one, tells rank 0 alone that it is at "localhost". But so do most programs for
  // one host, which must stay on loopback, and which have no reason to choose a secret.
  const bool spans_hosts = launch.hosts == HostCount::kSeveral ||
                           (launch.hosts == HostCount::kUnknown && secret.chosen());
  return OpenStore(url, {.timeout_ms = TimeoutUntil(deadline),
                         .serve = launch.place.rank == 0,
                         .serve_everywhere = spans_hosts && url.tcp && url.tcp->host == "localhost",
                         .secret = secret,
                         .dialer = DialerIdOf(name, launch)});
}

StoreUrl RendezvousOf(const plait_group_config& given, const Launch& launch) {
  const std::string folded = Fold(OrEmpty(given.rendezvous));
  StoreUrl url = folded.empty() || folded == "env://" ? StoreUrl{StoreFromEnvironment(launch)}
                                                      : StoreUrl::Parse(given.rendezvous);
  if (url.tcp && url.tcp->port == 0 && launch.place.size > 1) {
    Fail(PLAIT_ERROR_INVALID, "the other ranks cannot find port 0 of ", Quote(url.tcp->host),
         "; name a port, or serve a store first and pass its address on");
  }
  return url;
}

// Unless a launcher says, the ranks that listen on one address are taken to share a host.
int LocalRank(const Job& job, int rank) {
  if (const std::optional<int> told = LocalRankFromEnvironment()) return *told;
  const auto host = [](std::string_view address) { return address.substr(0, address.rfind(':')); };
  return static_cast<int>(
      std::ranges::count(std::span(job.addresses).first(rank), host(job.addresses[rank]), host));
}

}  // namespace

Launch LaunchOf(const plait_group_config& given) {
  if (given.size == 0 && given.rank == 0) return LaunchFromEnvironment();
  CheckPlace(given.rank, given.size, "rank", "size");
  return LaunchAt({given.rank, given.size});
}

std::shared_ptr<Membership> JoinWorld(const plait_group_config& given, const Launch& launch,
                                      std::shared_ptr<Store> store, const Deadline& deadline,
                                      GroupConfig& config) {
  const Place place = launch.place;
  RaiseDescriptorLimit();
  // auth=off trusts the network. A job on one host has none, and must still keep other users out.
  const Secret secret(config.options.Number("auth") != 0 || launch.hosts == HostCount::kOne);
  std::function<std::shared_ptr<Store>()> open;
  if (!store) {
    open = [&, url = RendezvousOf(given, launch)] {
      return OpenRendezvous(url, config.name, launch, secret, deadline.at);
    };
    if (place.size > 1) store = open();
  }
  std::shared_ptr<SocketMesh> mesh;
  const auto listen = [&](const Address& host) {
    mesh = std::make_shared<SocketMesh>(host);
    return mesh->address();
  };
  const Address host = ListeningAddress(config, launch, store.get());
  const bool fixed = *config.options.Text("interface") != '\0';
  const Job job = JoinJob({config.name, launch, secret, deadline.timeout_ms, deadline.at, host,
                           fixed, listen, std::move(store), open});
  mesh->Start(job, place.rank, secret);
  config.device.local_rank = LocalRank(job, place.rank);
  std::vector<int> members(place.size);
  std::iota(members.begin(), members.end(), 0);
  return std::make_shared<Membership>(mesh, job.id, std::move(members));
}

}  // namespace plait::core
