#include "core/group/opening.h"

#include <algorithm>
#include <utility>

#include "core/abi/guard.h"
#include "core/registry/host.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

plait_status SetupAllgather(const plait_setup* view, const void* blob, uint64_t bytes,
                            plait_sink sink, void* context) {
  const Setup& setup = Setup::Of(view);
  return Guard([&] {
    std::string own(std::string_view(static_cast<const char*>(blob), bytes));
    for (const std::string& each : setup.bootstrap.Allgather(setup.ranks, std::move(own))) {
      if (sink != nullptr) sink(context, each.data(), each.size());
    }
  });
}

plait_transport* Open(const plait_plugin& plugin, Setup setup) {
  Membership& membership = setup.bootstrap.membership();
  setup.struct_size = sizeof(plait_setup);
  setup.rank =
      static_cast<int>(std::ranges::find(setup.ranks, membership.rank()) - setup.ranks.begin());
  setup.size = static_cast<int>(setup.ranks.size());
  setup.address = membership.mesh()->host().c_str();
  setup.option_text = [](const plait_setup* self, const char* name) {
    return Setup::Of(self).options.Text(OrEmpty(name));
  };
  setup.option_number = [](const plait_setup* self, const char* name) {
    return Setup::Of(self).options.Number(OrEmpty(name));
  };
  setup.check = [](const plait_setup* self) {
    return Guard([&] { Setup::Of(self).bootstrap.Check(); });
  };
  setup.allgather = SetupAllgather;

  plait_transport* transport = nullptr;
  try {
    CallPlugin(
        Cat("the backend ", plugin.name, " failed to open on rank ", membership.rank(), ": "),
        [&] { return plugin.open(&setup, &transport); });
  } catch (const Error& error) {
    // If another rank has failed, this is only a symptom, and its cause makes the better error.
    const bool peer_lost = error.status() == PLAIT_ERROR_PEER_LOST;
    if (membership.Await(Clock::now() + (peer_lost ? kOpenFailureCauseWait : 0ms),
                         [](const EventLog& log) { return log.CollectiveCause(0).has_value(); })) {
      setup.bootstrap.Check();
    }
    throw;
  }
  return transport;
}

}  // namespace

std::vector<std::string> ComparedTerms(const Backend& backend, const Options& options) {
  std::vector<std::string> terms = options.Shared();
  terms.insert(terms.begin(), Cat("the backend ", backend.name(), " (wire version ",
                                  backend.plugin().wire_version, ")"));
  // Otherwise one rank's plugin could run a collective that another rank's core builds.
  if (const int hidden = AbiGate(backend.plugin().abi_minor).hidden_rows(); hidden != 0) {
    terms.push_back(Cat("a plugin too old for ", hidden, " types, reductions or operations"));
  }
  return terms;
}

void CheckAgreement(const Backend& backend, const Options& options, Bootstrap& bootstrap) {
  const std::vector<std::string> all = bootstrap.Allgather(Encode(ComparedTerms(backend, options)));
  for (int rank = 1; rank < bootstrap.size(); ++rank) {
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
                    const std::optional<Topology>& hosts, Bootstrap& bootstrap,
                    Transports& transports) {
  const auto open = [&](TransportRole role, const Backend& part, std::span<const int> ranks) {
    transports.Adopt(role, OpenTransport::Of(part.plugin(),
                                             Open(part.plugin(), {{}, options, bootstrap, ranks})));
  };
  open(kMain, backend.inter_host(), bootstrap.all_ranks());
  if (backend.Has(PLAIT_CAPABILITY_PEER_ISOLATION) &&
      !backend.Has(PLAIT_CAPABILITY_SELF_CHECKING)) {
    open(kCollectivesOnly, backend.inter_host(), bootstrap.all_ranks());
  }
  if (hosts) open(kLocal, *backend.intra_host(), hosts->members(hosts->own()));
  if (hosts && hosts->local_size() > 1 && backend.Has(PLAIT_CAPABILITY_PEER_ISOLATION)) {
    open(kLocalPointToPoint, *backend.intra_host(), hosts->members(hosts->own()));
  }
}

DeviceTransport OpenDeviceTransport(const Backend& backend, const Options& options,
                                    const DeviceChoice& choice, Bootstrap& bootstrap) {
  Device& device = Device::Of(backend.provider(), choice.Resolve(backend.provider()));
  const Setup setup{{.device = device.number()}, options, bootstrap, bootstrap.all_ranks()};
  const Device::Selection selection(device);
  return {OpenTransport::Of(backend.plugin(), Open(backend.plugin(), setup)), &device};
}

}  // namespace plait::core
