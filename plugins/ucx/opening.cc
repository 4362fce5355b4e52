// How a transport opens: the ranks find their near peers, and prove a network to the others.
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
// Each takes two of Linux's 4,096 segments. Past this, near peers talk by network, if there is one.
constexpr int kMostNearWorkersOnAHost = 512;

// Runs `step`, and returns what it returned on each rank. If it failed on any, throws on all.
std::vector<std::string> Agree(const plait_setup& setup, const std::function<std::string()>& step) {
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
struct Card {
  static Card Decode(std::string_view text) {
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
  std::string host;  // Equal among near peers.
  std::string mailbox;
};

void LogOnce(const plait_setup& setup, plait_log_level level, const std::string& message) {
  if (setup.rank == 0) host->log(level, message.c_str());
}

}  // namespace

void Transport::Open(const plait_setup& setup) {
  if (setup.size == 1) return;
  const bool as_fabric = setup.option_number(&setup, "as_fabric") != 0;
  std::vector<Card> cards;
  for (const std::string& text : Agree(setup, [&] {
         RequireRoom();
         std::string place = NearContext() != nullptr ? Neighborhood() : "";
         if (place.empty()) place = "rank " + std::to_string(setup.rank);
         station_.mailbox.emplace(setup.rank, station_.epoll);
         return Card{station_.token, !FabricPorts().empty(), setup.address, place,
                     station_.mailbox->address()}
             .Encode();
       })) {
    cards.push_back(Card::Decode(text));
  }
  std::vector<std::string> hosts;
  std::set<std::string> addresses;
  for (int peer = 0; peer < setup.size; ++peer) {
    const Card& card = cards[peer];
    contacts_[peer] = {card.token, card.host == cards[setup.rank].host ? card.mailbox : ""};
    hosts.push_back(card.host);
    addresses.insert(card.address);
  }
  const auto near_ranks = std::ranges::count(hosts, hosts[setup.rank]);
  if (near_ranks == 1) station_.mailbox.reset();
  if (near_ranks == setup.size) return;
  station_.near_workers_left = kMostNearWorkersOnAHost / near_ranks;

  const std::vector<int> partners = PartnersOf(setup.rank, hosts);
  if (std::ranges::all_of(cards, &Card::has_fabric)) {
    try {
      station_.on_fabric = true;
      Connect(setup, FabricContext, partners);
      return LogOnce(setup, PLAIT_LOG_DEBUG, "ucx has connected over RDMA");
    } catch (const Error& error) {
      Disconnect(PLAIT_ERROR_ABORTED, "closed");
      static std::atomic_flag warned;
      LogOnce(setup, warned.test_and_set() ? PLAIT_LOG_DEBUG : PLAIT_LOG_WARNING,
              std::string("ucx turns to TCP, since RDMA does not connect: ") + error.what());
    }
  }
  station_.on_fabric = as_fabric;
  std::string interface;
  ucp_context_h context = nullptr;
  // Each rank holds a port until all have one, so that none takes another's.
  File port;
  Agree(setup, [&] {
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
  std::vector<std::string> workers = Agree(setup, [&] {
    if (context() == nullptr) {
      throw Error(PLAIT_ERROR_UNAVAILABLE,
                  "UCX cannot open the port, or its settings leave it out");
    }
    station_.main = std::make_unique<Worker>(context(), station_.epoll, station_.on_packet);
    listener_.emplace(station_.main->descriptors(), timer_);
    return station_.main->address();
  });
  for (int peer = 0; peer < setup.size; ++peer) contacts_[peer].worker = std::move(workers[peer]);
  for (const int partner : partners) LinkTo(partner).SayHello();
  for (int round = 1;; ++round) {
    const std::vector<std::string> waiting = Agree(setup, [&]() -> std::string {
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
      if (!link.has_met()) silent = partner;
    }
    if (!silent || (!moved && Clock::now() >= end)) return silent;
    if (moved) continue;
    CheckHost(setup.check(&setup));
    Sleep(kHelloPause);
  }
}

}  // namespace plait::ucx
