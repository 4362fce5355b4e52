// How a transport opens: the ranks find their local peers, and prove a network to the others.
#include <algorithm>
#include <cstring>
#include <set>

#include "plugins/boundary/host.h"
#include "plugins/ucx/contexts.h"
#include "plugins/ucx/devices.h"
#include "plugins/ucx/partners.h"
#include "plugins/ucx/resources.h"
#include "plugins/ucx/transport.h"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// Silence is a failure after this many rounds. All ranks begin each round together, so one that was
// stopped for a while is not taken for a broken network.
constexpr int kHelloRounds = 3;
constexpr auto kHelloRound = 1s;
constexpr auto kHelloRoundPerRank = 5ms;
constexpr auto kHelloPause = 5ms;
// Each takes two of Linux's 4,096 segments. Past this, local peers talk by network, if there is
// one.
constexpr int kMaxLocalWorkersOnAHost = 512;

// Runs `step`, and returns what it returned on each rank. If it failed on any, throws on all.
std::vector<std::string> AllgatherOrFail(const plait_setup& setup,
                                         const std::function<std::string()>& step) {
  std::string own;
  try {
    own = static_cast<char>(PLAIT_OK) + step();
  } catch (const Error& error) {
    own = static_cast<char>(error.status()) + std::string(error.what());
  }
  std::vector<std::string> all = Allgather(setup, own);
  // A limit is the likelier cause of other ranks' failures.
  auto failed = std::ranges::find_if(all, [](auto& each) { return each[0] == PLAIT_ERROR_LIMIT; });
  const plait_status status = failed != all.end() ? PLAIT_ERROR_LIMIT : PLAIT_ERROR_UNAVAILABLE;
  if (failed == all.end()) {
    failed = std::ranges::find_if(all, [](auto& each) { return each[0] != PLAIT_OK; });
  }
  if (failed != all.end()) {
    throw Error(status,
                "on rank " + std::to_string(failed - all.begin()) + ", " + failed->substr(1));
  }
  for (std::string& each : all) each.erase(0, 1);
  return all;
}

// What each rank tells the others first.
struct RankInfo {
  static RankInfo Decode(std::string_view text) {
    const auto take = [&] {
      const std::string_view field = text.substr(0, text.find('\n'));
      text.remove_prefix(field.size() + 1);
      return std::string(field);
    };
    return {std::stoull(take()), take() == "y", take(), take(), std::string(text)};
  }
  std::string Encode() const {
    return std::to_string(token) + (has_fabric ? "\ny\n" : "\nn\n") + address + "\n" + host + "\n" +
           mailbox;
  }

  uint64_t token;
  bool has_fabric;
  std::string address;
  std::string host;  // Equal among local peers.
  std::string mailbox;
};

void LogOnce(const plait_setup& setup, plait_log_level level, const std::string& message) {
  if (setup.rank == 0) host->log(level, message.c_str());
}

}  // namespace

void Transport::Open(const plait_setup& setup) {
  if (setup.size == 1) return;
  const bool as_fabric = setup.option_number(&setup, "as_fabric") != 0;
  std::vector<RankInfo> infos;
  for (const std::string& text : AllgatherOrFail(setup, [&] {
         RequireRoom();
         std::string place = LocalContext() != nullptr ? LocalityKey() : "";
         if (place.empty()) place = "rank " + std::to_string(setup.rank);
         shared_.mailbox.emplace(setup.rank, shared_.epoll);
         return RankInfo{shared_.token, !FabricPorts().empty(), setup.address, place,
                         shared_.mailbox->address()}
             .Encode();
       })) {
    infos.push_back(RankInfo::Decode(text));
  }
  std::vector<std::string> hosts;
  std::set<std::string> addresses;
  for (int peer = 0; peer < setup.size; ++peer) {
    const RankInfo& info = infos[peer];
    contacts_[peer] = {info.token, info.host == infos[setup.rank].host ? info.mailbox : ""};
    hosts.push_back(info.host);
    addresses.insert(info.address);
  }
  const auto local_ranks = std::ranges::count(hosts, hosts[setup.rank]);
  if (local_ranks == 1) shared_.mailbox.reset();
  if (local_ranks == setup.size) return;
  shared_.local_workers_left = kMaxLocalWorkersOnAHost / local_ranks;

  const std::vector<int> partners = PartnersOf(setup.rank, hosts);
  if (std::ranges::all_of(infos, &RankInfo::has_fabric)) {
    try {
      shared_.on_fabric = true;
      Connect(setup, FabricContext, partners);
      return LogOnce(setup, PLAIT_LOG_DEBUG, "ucx has connected over RDMA");
    } catch (const Error& error) {
      Disconnect(PLAIT_ERROR_ABORTED, "closed");
      static std::atomic_flag warned;
      LogOnce(setup, warned.test_and_set() ? PLAIT_LOG_DEBUG : PLAIT_LOG_WARNING,
              std::string("ucx turns to TCP, since RDMA does not connect: ") + error.what());
    }
  }
  shared_.on_fabric = as_fabric;
  std::string interface;
  ucp_context_h context = nullptr;
  // Each rank holds a port until all have one, so that none takes another's.
  File port;
  AllgatherOrFail(setup, [&] {
    interface = ChooseInterface(setup.address, addresses);
    context = TcpContext(interface, std::strchr(setup.address, ':') != nullptr, as_fabric);
    port = ReservePort(setup.address);
    return "";
  });
  port = {};
  Connect(setup, [&] { return context; }, partners);
  LogOnce(setup, PLAIT_LOG_DEBUG, "ucx has connected over TCP, from " + interface);
}

void Transport::Connect(const plait_setup& setup, const std::function<ucp_context_h()>& context,
                        const std::vector<int>& partners) {
  std::vector<std::string> workers = AllgatherOrFail(setup, [&] {
    if (context() == nullptr) {
      throw Error(PLAIT_ERROR_UNAVAILABLE,
                  lib.is_bundled ? "Plait's own UCX has no RDMA; install UCX 1.13 or later, or set "
                                   "PLAIT_UCX_ROOT to the cluster's"
                                 : "UCX cannot open the port, or its settings leave it out");
    }
    shared_.main = std::make_unique<Worker>(context(), shared_.epoll, shared_.on_packet);
    listener_.emplace(shared_.main->descriptors(), timer_);
    return shared_.main->address();
  });
  for (int peer = 0; peer < setup.size; ++peer) contacts_[peer].worker = std::move(workers[peer]);
  for (const int partner : partners) LinkTo(partner).SayHello();
  for (int round = 1;; ++round) {
    const std::vector<std::string> waiting = AllgatherOrFail(setup, [&]() -> std::string {
      const std::optional<int> silent = AwaitHellos(setup, partners);
      if (!silent || round < kHelloRounds) return silent ? "waiting" : "";
      throw Error(PLAIT_ERROR_UNAVAILABLE,
                  "UCX gets no answer from rank " + std::to_string(*silent) +
                      "; check the firewall, and that its interface's first address is reachable");
    });
    if (std::ranges::all_of(waiting, &std::string::empty)) return;
  }
}

std::optional<int> Transport::AwaitHellos(const plait_setup& setup,
                                          const std::vector<int>& partners) {
  const Clock::time_point end = Clock::now() + kHelloRound + kHelloRoundPerRank * setup.size;
  for (;;) {
    polls_until_all_ = 0;
    const bool moved = Poll();
    std::optional<int> silent;
    for (const int partner : partners) {
      const Link& link = LinkTo(partner);
      if (const std::optional<Error>& failure = link.connection().failure()) {
        throw Error(failure->status(),
                    "connecting to rank " + std::to_string(partner) + ": " + failure->what());
      }
      if (!link.has_exchanged_hellos()) silent = partner;
    }
    if (!silent || (!moved && Clock::now() >= end)) return silent;
    if (moved) continue;
    CheckHost(setup.check(&setup));
    Sleep(kHelloPause);
  }
}

}  // namespace plait::ucx
