#include "core/group/choice.h"

#include <utility>

#include "core/group/host_discovery.h"
#include "core/group/mesh_plugin.h"
#include "core/group/opening.h"
#include "core/os/process.h"
#include "core/registry/registry.h"

namespace plait::core {
namespace {

constexpr const char* kFirstChoice = "shm+ucx";
constexpr const char* kSecondChoice = "shm+gloo";

class Chooser {
 public:
  Chooser(const GroupConfig& blueprint, Membership& membership, const Deadline& deadline,
          Transports& transports)
      : blueprint_(blueprint),
        membership_(membership),
        deadline_(deadline),
        transports_(transports) {}

  HostPart Choose() {
    const Backend& asked = *blueprint_.backend;
    CheckAgreement(asked, blueprint_.options, membership_, deadline_);
    const bool on_device = asked.Has(PLAIT_CAPABILITY_ON_DEVICE);
    if (asked.near() == nullptr && !on_device) return Open({&asked, blueprint_.options});
    const int hosts = hosts_.emplace(DiscoverHosts(membership_, deadline_)).count();
    if (!asked.automatic() && !on_device) return Open({&asked, blueprint_.options, hosts_});
    if (hosts > 1) return on_device ? OpenChosen(ShmOverMesh()) : ChooseAcrossHosts();
    hosts_.reset();
    if (!on_device) Log("takes shm, since all its ranks share a host");
    return OpenChosen(*UnderShm(nullptr).near());
  }

 private:
  HostPart ChooseAcrossHosts() {
    // Finding out can take seconds, so the groups of one job do it once.
    std::string first_problem = FirstProblem(
        kFirstChoice, *blueprint_.ucx_failed ? "an earlier group could not use it" : "");
    bool warn = false;
    if (first_problem.empty()) {
      try {
        HostPart part = OpenChosen(LoadBackend(kFirstChoice));
        Log(Cat("takes ", kFirstChoice, ", which has connected its hosts"));
        return part;
      } catch (const Error& error) {
        // ucx reports this on every rank at the same step, so all go on together.
        if (error.status() != PLAIT_ERROR_UNAVAILABLE) throw;
        std::exchange(transports_, {}).Close();
        first_problem = error.what();
        warn = !blueprint_.ucx_failed->exchange(true);
      }
    }
    Log(Cat("passes over ", kFirstChoice, ": ", first_problem));
    if (const std::string problem = FirstProblem(kSecondChoice, ""); !problem.empty()) {
      Fail(PLAIT_ERROR_UNAVAILABLE,
           "the ranks are on several hosts, which takes ucx or gloo on every rank, but\n  ",
           first_problem, "\n  ", problem);
    }
    HostPart part = OpenChosen(LoadBackend(kSecondChoice));
    Log(Cat("takes ", kSecondChoice, ", which has connected its hosts"));
    // UCX is installed, so the user expects its speed.
    if (warn && membership_.rank() == 0) {
      Warn(Cat("auto takes ", kSecondChoice, ", since ", first_problem,
               ". Set PLAIT_BACKEND=", kSecondChoice, " to skip the attempt."));
    }
    return part;
  }

  // Why some rank cannot run the backend, or nothing. `problem` is any that this rank knows of.
  std::string FirstProblem(const char* name, std::string problem) {
    try {
      if (problem.empty()) LoadBackend(name).Probe();
    } catch (const Error& error) {
      problem = error.what();
    }
    const std::vector<std::string> problems = membership_.Allgather(problem, deadline_);
    const auto first = std::ranges::find_if_not(problems, &std::string::empty);
    return first == problems.end() ? "" : Cat("on rank ", first - problems.begin(), ", ", *first);
  }

  HostPart OpenChosen(const Backend& backend) {
    HostPart part{&backend, backend.DefaultOptions(), hosts_};
    part.options.Inherit(blueprint_.options);
    if (hosts_) CheckAgreement(backend, part.options, membership_, deadline_);
    return Open(std::move(part));
  }

  HostPart Open(HostPart part) {
    OpenTransports(*part.backend, part.options, part.hosts, membership_, deadline_, transports_);
    return part;
  }

  void Log(const std::string& choice) const {
    Debug(
        Cat("rank ", membership_.rank(), " of group ", Quote(blueprint_.name), ": auto ", choice));
  }

  const GroupConfig& blueprint_;
  Membership& membership_;
  const Deadline& deadline_;
  Transports& transports_;
  std::optional<Topology> hosts_;
};

}  // namespace

HostPart OpenHostPart(const GroupConfig& blueprint, Membership& membership,
                      const Deadline& deadline, Transports& transports) {
  return Chooser(blueprint, membership, deadline, transports).Choose();
}

}  // namespace plait::core
