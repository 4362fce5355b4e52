// Chooses and opens a group's backend for the host.
#include <algorithm>
#include <utility>

#include "core/group/opening.h"
#include "core/os/process.h"
#include "core/registry/registry.h"

namespace plait::core {
namespace {

constexpr const char* kFirstChoice = "shm+ucx";
constexpr const char* kSecondChoice = "shm+gloo";

struct BackendChooser {
  HostBackend Choose() {
    const Backend& asked = *config.backend;
    CheckAgreement(asked, config.options, bootstrap);
    const bool on_device = asked.Has(PLAIT_CAPABILITY_ON_DEVICE);
    if (asked.intra_host() == nullptr && !on_device) return Open({&asked, config.options});
    const int host_count = topology.emplace(DiscoverTopology(bootstrap)).count();
    if (DebugEnabled() && bootstrap.rank() == 0) LogTopology();
    if (!asked.automatic() && !on_device) return Open({&asked, config.options, topology});
    if (host_count > 1) return on_device ? OpenChosen(ShmOverMesh()) : ChooseAcrossHosts();
    topology.reset();
    if (!on_device) Log("auto takes shm, since all its ranks share a host");
    return OpenChosen(*CombineWithShm(nullptr).intra_host());
  }

  HostBackend ChooseAcrossHosts() {
    // Finding that ucx cannot connect can take seconds, so the groups of one job try it only once.
    std::string first_problem =
        FirstProblem(kFirstChoice, *config.ucx_failed ? "an earlier group could not use it" : "");
    bool warn = false;
    if (first_problem.empty()) {
      try {
        HostBackend chosen = OpenChosen(LoadBackend(kFirstChoice));
        Log(Cat("auto takes ", kFirstChoice, ", which has connected its hosts"));
        return chosen;
      } catch (const Error& error) {
        // ucx reports this on every rank at the same step, so all go on together.
        if (error.status() != PLAIT_ERROR_UNAVAILABLE) throw;
        std::exchange(transports, {}).Close();
        first_problem = error.what();
        warn = !config.ucx_failed->exchange(true);
      }
    }
    Log(Cat("auto passes over ", kFirstChoice, ": ", first_problem));
    if (const std::string problem = FirstProblem(kSecondChoice, ""); !problem.empty()) {
      // A job whose data is all on devices sends little else, and needs neither.
      Log(Cat("auto passes over ", kSecondChoice, ": ", problem));
      ExplainMeshUse(Cat(first_problem, "\n  ", problem));
      return OpenChosen(ShmOverMesh());
    }
    HostBackend chosen = OpenChosen(LoadBackend(kSecondChoice));
    Log(Cat("auto takes ", kSecondChoice, ", which has connected its hosts"));
    // UCX is installed, so the user expects its speed.
    if (warn && bootstrap.rank() == 0) {
      Warn(Cat("auto takes ", kSecondChoice, ", since ", first_problem,
               ". Set PLAIT_BACKEND=", kSecondChoice, " to skip the attempt."));
    }
    return chosen;
  }

  // Why some rank cannot run the backend, or nothing. `problem` is any that this rank knows of.
  std::string FirstProblem(const char* name, std::string problem) {
    try {
      if (problem.empty()) LoadBackend(name).Probe();
    } catch (const Error& error) {
      problem = error.what();
    }
    const std::vector<std::string> problems = bootstrap.Allgather(problem);
    const auto first = std::ranges::find_if_not(problems, &std::string::empty);
    return first == problems.end() ? "" : Cat("on rank ", first - problems.begin(), ", ", *first);
  }

  HostBackend OpenChosen(const Backend& backend) {
    HostBackend chosen{&backend, backend.DefaultOptions(), topology};
    chosen.options.Inherit(config.options);
    if (topology) CheckAgreement(backend, chosen.options, bootstrap);
    return Open(std::move(chosen));
  }

  HostBackend Open(HostBackend chosen) {
    OpenTransports(*chosen.backend, chosen.options, chosen.hosts, bootstrap, transports);
    return chosen;
  }

  void Log(const std::string& what) const {
    Debug(Cat("rank ", bootstrap.rank(), " of group ", Quote(config.name), ": ", what));
  }

  void LogTopology() const {
    std::string text = "hosts";
    for (int host = 0; host < topology->count(); ++host) {
      text += Cat(" [", NameRanks(topology->members(host)), "]");
    }
    Log(text);
  }

  const GroupConfig& config;
  Bootstrap& bootstrap;
  Transports& transports;
  std::optional<Topology> topology{};
};

}  // namespace

HostBackend OpenHostBackend(const GroupConfig& config, Bootstrap& bootstrap,
                            Transports& transports) {
  return BackendChooser{config, bootstrap, transports}.Choose();
}

}  // namespace plait::core
