#include "core/group/world.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/os/process.h"
#include "core/rendezvous/join.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

// Where the other ranks will find this one, if some prove to be on other hosts.
Address ListeningAddress(const GroupConfig& config, const Launch& launch, const Store* store) {
  const std::string_view interface = config.options.Text("interface");
  if (!interface.empty()) return Address::OfInterface(interface);
  const std::optional<Address> route = store != nullptr ? RouteToJob(launch, store) : std::nullopt;
  return route.value_or(Address::OfInterface("127.0.0.1"));
}

std::shared_ptr<Store> OpenRendezvous(const StoreUrl& url, const std::string& name,
                                      const Launch& launch, const Secret& secret, Time deadline) {
  return OpenStore(url, {.timeout_ms = TimeoutUntil(deadline),
                         .serve = launch.place.rank == 0,
                         .serve_everywhere = ServesEverywhere(url, launch, secret),
                         .secret = secret,
                         .dialer = DialerIdOf(name, launch)});
}

StoreUrl RendezvousOf(std::string_view rendezvous, const Launch& launch, bool is_needed) {
  const std::string folded = Fold(rendezvous);
  StoreUrl url = folded.empty() || folded == "env://" ? StoreUrl{StoreFromEnvironment(launch)}
                                                      : StoreUrl::Parse(rendezvous);
  if (url.tcp && url.tcp->port == 0 && is_needed) {
    Fail(PLAIT_ERROR_INVALID, "the other ranks cannot find port 0 of ", Quote(url.tcp->host),
         "; name a port, or serve a store first and pass its address on");
  }
  return url;
}

JoinPoint MakeJoinPoint(std::string_view name, std::string_view rendezvous,
                        std::shared_ptr<Store> store, Launch launch, bool auth) {
  // That a job has one rank does not say where its newcomers will be.
  if (launch.place.size == 1 && MasterHost()) launch.hosts = HostCount::kUnknown;
  StoreUrl url = store ? StoreUrl{} : RendezvousOf(rendezvous, launch, true);
  return {std::string(name), std::move(store), std::move(url), SecretOf(auth, launch), launch};
}

}  // namespace

// auth=off trusts the network. A job on one host has none, and must still keep other users out.
Secret SecretOf(bool auth, const Launch& launch) {
  return Secret(auth || launch.hosts == HostCount::kOne);
}

// Unless a launcher says, the ranks that listen on one address are taken to share a host.
int LocalRank(const Job& job, int rank) {
  if (const std::optional<int> told = LocalRankFromEnvironment()) return *told;
  return static_cast<int>(std::ranges::count(std::span(job.addresses).first(rank),
                                             HostOf(job.addresses[rank]), HostOf));
}

Launch LaunchOf(const plait_group_config& given) {
  if (given.size == 0 && given.rank == 0) return LaunchFromEnvironment();
  CheckPlace(given.rank, given.size, "rank", "size");
  return LaunchAt({given.rank, given.size});
}

Launch NewcomerLaunchOf(const plait_group_config& given) {
  if (given.size == 0 && given.rank == 0) {
    return StartedByLauncher() ? LaunchFromEnvironment() : LaunchAt({PLAIT_ANY_RANK, 0});
  }
  if (given.rank < PLAIT_ANY_RANK || given.rank >= kMaxRanks || given.size < 0) {
    Fail(PLAIT_ERROR_INVALID, "rank is ", given.rank, " and size is ", given.size,
         "; use a rank from 0 to ", kMaxRanks - 1, ", or -1 for any, and no negative size");
  }
  return LaunchAt({given.rank, given.size});
}

void CheckOneRendezvous(const plait_group_config& given, const Store* store) {
  if (store != nullptr && !Trim(OrEmpty(given.rendezvous)).empty()) {
    Fail(PLAIT_ERROR_INVALID, "both a store and the rendezvous ", Quote(given.rendezvous),
         " are given; pass one");
  }
}

JoinPoint JoinPointToListenAt(const plait_group_config& given, std::shared_ptr<Store> store,
                              const GroupConfig& config) {
  CheckOneRendezvous(given, store.get());
  if (!Trim(OrEmpty(given.backend)).empty() || !Trim(OrEmpty(given.options)).empty() ||
      given.timeout_ms != 0 || given.rank != 0 || given.size != 0) {
    Fail(PLAIT_ERROR_INVALID,
         "it takes no backend, options, timeout, rank or size; leave them zero");
  }
  GroupConfig::CheckForNewcomer(given);
  const Origin& origin = *config.origin;
  std::string_view rendezvous = Trim(OrEmpty(given.rendezvous));
  if (!store && rendezvous.empty()) {
    rendezvous = origin.rendezvous;
    store = origin.store.lock();
    if (!store && origin.from_store) {
      Fail(PLAIT_ERROR_INVALID, "the group was made from a store that has been destroyed since; ",
           "pass a store or a rendezvous");
    }
  }
  const std::string_view name = Trim(OrEmpty(given.name));
  return MakeJoinPoint(name.empty() ? config.name : name, rendezvous, std::move(store),
                       origin.launch, config.options.Number("auth") != 0);
}

JoinPoint JoinPointToJoinAt(const plait_group_config& given, std::shared_ptr<Store> store,
                            const Launch& launch, const GroupConfig* parent) {
  CheckOneRendezvous(given, store.get());
  const std::string inherited = parent != nullptr ? Cat("auth=", parent->options.Text("auth")) : "";
  const bool auth =
      CoreOptionFromEnvironment("auth", Cat(inherited, ",", OrEmpty(given.options))) != 0;
  const std::string_view name = Trim(OrEmpty(given.name));
  return MakeJoinPoint(name.empty() ? "world" : name, OrEmpty(given.rendezvous), std::move(store),
                       launch, auth);
}

std::shared_ptr<Membership> StartJob(const std::shared_ptr<SocketMesh>& mesh, const Job& job,
                                     int rank, const Secret& secret, int epoch) {
  mesh->Start(job, rank, secret);
  std::vector<int> members(job.addresses.size());
  std::iota(members.begin(), members.end(), 0);
  return std::make_shared<Membership>(mesh, job.id, std::move(members), epoch);
}

std::shared_ptr<Membership> JoinWorld(const plait_group_config& given, const Launch& launch,
                                      std::shared_ptr<Store> store, const Deadline& deadline,
                                      GroupConfig& config) {
  const Place place = launch.place;
  RaiseDescriptorLimit();
  config.origin = std::make_shared<Origin>(launch, std::string(OrEmpty(given.rendezvous)), store,
                                           store != nullptr);
  const Secret secret = SecretOf(config.options.Number("auth") != 0, launch);
  std::function<std::shared_ptr<Store>()> open;
  if (!store) {
    open = [&, url = RendezvousOf(OrEmpty(given.rendezvous), launch, place.size > 1)] {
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
  Job job = JoinJob({config.name, launch, secret, deadline.timeout_ms, deadline.at, host, fixed,
                     listen, std::move(store), open});
  for (int rank = 0; rank < place.size; ++rank) job.identities.push_back(Mix(job.id, rank));
  config.device.local_rank = LocalRank(job, place.rank);
  return StartJob(mesh, job, place.rank, secret);
}

}  // namespace plait::core
