#include "core/group/opening.h"

#include <numeric>
#include <utility>

#include "core/abi/guard.h"
#include "core/group/setup.h"
#include "core/registry/host.h"

namespace plait::core {
namespace {

std::vector<int> AllRanks(const Membership& membership) {
  std::vector<int> all(membership.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

plait_transport* Open(const plait_plugin& plugin, const Setup& setup) {
  Membership& membership = setup.membership;
  plait_transport* transport = nullptr;
  try {
    CallPlugin(
        Cat("the backend ", plugin.name, " failed to open on rank ", membership.rank(), ": "),
        [&] { return plugin.open(&setup, &transport); });
  } catch (const Error& error) {
    // If another rank is in trouble, this is only a symptom, and its cause makes the better error.
    const bool peer_lost = error.status() == PLAIT_ERROR_PEER_LOST;
    if (membership.Await(Clock::now() + (peer_lost ? 500ms : 0ms),
                         [](const EventLog& log) { return log.CollectiveCause(0).has_value(); })) {
      membership.CheckCreation(setup.deadline);
    }
    throw;
  }
  return transport;
}

}  // namespace

void CheckAgreement(const Backend& backend, const Options& options, Membership& membership,
                    const Deadline& deadline) {
  std::vector<std::string> terms = options.Shared();
  terms.insert(terms.begin(), Cat("the backend ", backend.name(), " (wire version ",
                                  backend.plugin().wire_version, ")"));
  const std::vector<std::string> all = membership.Allgather(Encode(terms), deadline);
  for (int rank = 1; rank < membership.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const std::vector<std::string> first = Reader(all[0]).Strings();
    const std::vector<std::string> other = Reader(all[rank]).Strings();
    const auto [a, b] = std::ranges::mismatch(first, other);
    Fail(PLAIT_ERROR_MISMATCH, "ranks disagree: rank 0 has ", a != first.end() ? *a : "no option",
         " but rank ", rank, " has ", b != other.end() ? *b : "no option",
         "; give every rank the same");
  }
}

void OpenTransports(const Backend& backend, const Options& options,
                    const std::optional<Topology>& hosts, Membership& membership,
                    const Deadline& deadline, Transports& transports) {
  const auto open = [&](Transports::Lane lane, const Backend& part, std::span<const int> ranks) {
    const Setup setup(options, membership, ranks, deadline);
    transports.Adopt(lane, part.plugin(), Open(part.plugin(), setup));
  };
  const std::vector<int> all = AllRanks(membership);
  open(Transports::kMain, backend.far(), all);
  if (backend.Has(PLAIT_CAPABILITY_PEER_ISOLATION) &&
      !backend.Has(PLAIT_CAPABILITY_SELF_CHECKING)) {
    open(Transports::kCollectives, backend.far(), all);
  }
  if (hosts) open(Transports::kLocal, *backend.near(), hosts->members(hosts->own()));
  if (hosts && hosts->local_size() > 1 && backend.Has(PLAIT_CAPABILITY_PEER_ISOLATION)) {
    open(Transports::kLocalTransfers, *backend.near(), hosts->members(hosts->own()));
  }
}

DeviceTransport OpenDeviceTransport(const Backend& backend, const Options& options,
                                    const DeviceChoice& choice, Membership& membership,
                                    const Deadline& deadline) {
  Device& device = Device::Of(backend.provider(), choice.Among(backend.provider()));
  const std::vector<int> all = AllRanks(membership);
  Setup setup(options, membership, all, deadline);
  setup.device = device.number();
  const Device::Selection selection(device);
  return {&backend.plugin(), Open(backend.plugin(), setup), &device};
}

}  // namespace plait::core
