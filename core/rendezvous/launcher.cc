#include "core/rendezvous/launcher.h"

#include <algorithm>
#include <array>
#include <span>

#include "core/os/process.h"
#include "core/rendezvous/slurm.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

constexpr uint16_t kDefaultPort = 29500;

std::string Text(const char* name) { return Environment(name).value_or(""); }

std::string TorchrunJobId() {
  // Either may run inside the other. Every static job of torchrun's is called "none".
  const std::optional<std::string> run = Environment("TORCHELASTIC_RUN_ID");
  return Cat(Text("PLAIT_RUN_ID"), run ? Cat(*run, ":", Text("MASTER_PORT")) : "");
}

std::string OpenMpiJobId() { return Text("PMIX_NAMESPACE"); }

// MPICH gives its job no name. But each rank descends from a proxy that is told where mpiexec
// listens, and which of its process groups it serves.
std::string HydraJobId() {
  for (const char* name : {"I_MPI_HYDRA_UUID", "PMI_KVSNAME"}) {
    if (const std::optional<std::string> id = Environment(name)) return *id;
  }
  if (!Environment("MPI_LOCALNRANKS")) return "";
  for (const std::vector<std::string>& words : ReadAncestry("cmdline")) {
    if (words.empty() || !words.front().ends_with("hydra_pmi_proxy")) continue;
    const auto value = [&](std::string_view flag) {
      const auto found = std::ranges::find(words, flag);
      return words.end() - found > 1 ? found[1] : "";
    };
    return Cat(value("--control-port"), "/", value("--pgid"));
  }
  return "";
}

struct Launcher {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  std::string (*job_id)();
};

// Launchers that usually run inside another come first.
constexpr auto kLaunchers = std::to_array<Launcher>({
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", TorchrunJobId},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", OpenMpiJobId},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", HydraJobId},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
     SlurmJobId},
});
constexpr const Launcher* kPlain = &kLaunchers.front();
constexpr const Launcher* kSlurm = &kLaunchers.back();

// The rank and size that one launcher's variables claim for this process.
struct Claim {
  const Launcher* launcher;
  const char* size_name;
  // How many generations of processes, from this one up, were started with these variables.
  ptrdiff_t age = 0;

  std::optional<int64_t> rank() const { return ParseInteger(Text(launcher->rank)); }
  std::optional<int64_t> size() const { return ParseInteger(Text(size_name)); }
  // RANK and WORLD_SIZE from a script or a pod's definition, and not from torchrun or `plait run`.
  bool set_by_hand() const {
    return launcher == kPlain && TorchrunJobId().empty() &&
           !Environment("TORCHELASTIC_USE_AGENT_STORE");
  }
  std::string ToString() const {
    return Cat(launcher->rank, "=", Text(launcher->rank), " ", size_name, "=", Text(size_name));
  }
};

// An outer launcher's variables were already set in the processes that run the inner one.
void SortByAge(std::vector<Claim>& claims) {
  const auto ancestry = ReadAncestry("environ");
  for (Claim& claim : claims) {
    const auto has_claim = [&](const std::vector<std::string>& variables) {
      return std::ranges::all_of(std::array{claim.launcher->rank, claim.size_name}, [&](auto name) {
        return std::ranges::count(variables, Cat(name, "=", OrEmpty(std::getenv(name)))) != 0;
      });
    };
    claim.age = std::ranges::find_if_not(ancestry, has_claim) - ancestry.begin();
  }
  std::ranges::stable_sort(claims, {}, &Claim::age);
}

// Every launcher's claim, the innermost first. The order matters even if they agree, since an outer
// launcher names another job.
std::vector<Claim> Claims() {
  std::vector<Claim> claims;
  for (const Launcher& launcher : kLaunchers) {
    if (!Environment(launcher.rank) || (&launcher == kSlurm && !IsSlurmTask())) continue;
    const bool by_job = &launcher == kSlurm && !Environment(launcher.size);
    claims.push_back({&launcher, by_job ? "SLURM_NTASKS" : launcher.size});
  }
  if (claims.size() > 1) SortByAge(claims);
  return claims;
}

bool Agree(std::span<const Claim> claims) {
  return std::ranges::all_of(claims, [&](const Claim& claim) {
    return claim.rank() == claims.front().rank() && claim.size() == claims.front().size();
  });
}

// Leaves the innermost launcher first, and others only if they agree or nothing tells them apart.
std::vector<Claim> InnermostClaims(std::vector<Claim> claims) {
  const auto drop = [&](auto is_outer) {
    if (!std::ranges::all_of(claims, is_outer)) std::erase_if(claims, is_outer);
  };
  drop([](const Claim& claim) { return !Environment(claim.size_name); });
  if (claims.empty()) return claims;
  drop([age = claims.front().age](const Claim& claim) { return claim.age > age; });
  if (Agree(claims)) return claims;

  // The variables came at once, as when a daemon starts the rank. Go by how launchers usually nest.
  if (claims.front().launcher == kPlain && !claims.front().set_by_hand()) return {claims.front()};
  const bool by_mpi = std::ranges::any_of(claims, [](const Claim& claim) {
    return claim.launcher != kPlain && claim.launcher != kSlurm;
  });
  drop([&](const Claim& claim) {
    if (claim.launcher == kSlurm) return by_mpi || claim.size() == 1;
    return by_mpi && claim.size() == 1 && claim.launcher == kPlain;
  });
  return claims;
}

int64_t RequireNumber(const char* name) {
  const std::optional<std::string> text = Environment(name);
  if (!text) {
    Fail(
        PLAIT_ERROR_INVALID, name, " is not set. Start the program with `plait run -n N -- ",
        "PROGRAM`, torchrun, mpirun or srun; or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT");
  }
  const std::optional<int64_t> number = ParseInteger(*text);
  if (!number) Fail(PLAIT_ERROR_INVALID, name, " is ", Quote(*text), "; set it to a whole number");
  return *number;
}

// Each fact comes from the first of the launchers that gives it.
Launch Describe(Launch launch, std::span<const Claim> claims) {
  launch.job_id = Text("PLAIT_JOB_ID");
  if (launch.place.size == 1) launch.hosts = HostCount::kOne;
  for (const Claim& claim : claims) {
    if (launch.job_id.empty()) launch.job_id = claim.launcher->job_id();
    const std::optional<std::string> local = Environment(claim.launcher->local_size);
    if (local && launch.hosts == HostCount::kUnknown) {
      launch.hosts = local == Cat(launch.place.size) ? HostCount::kOne : HostCount::kSeveral;
    }
  }
  return launch;
}

// Below the range from which Linux picks ports for connections.
uint16_t PortFor(std::string_view job) { return 20000 + Hash(job) % 9000; }

uint16_t PortFromEnvironment(const Launch& launch) {
  if (const auto own = Environment("PLAIT_STORE_PORT")) return ParsePort(*own, "PLAIT_STORE_PORT");
  if (const auto master = Environment("MASTER_PORT")) {
    const uint16_t port = ParsePort(*master, "MASTER_PORT");
    if (!Environment("TORCHELASTIC_USE_AGENT_STORE") && !Environment("TORCHELASTIC_RUN_ID")) {
      return port;
    }
    // Under torchrun the port is for PyTorch's store, which the agent or rank 0 serves.
    const uint16_t derived = PortFor(Cat(port));
    return derived != port ? derived : derived + 1;
  }
  if (!launch.job_id.empty()) return PortFor(launch.job_id);
  const std::string step = SlurmJobId();
  return step == "." ? kDefaultPort : PortFor(step);
}

}  // namespace

void CheckPlace(int64_t rank, int64_t size, const char* rank_name, const char* size_name) {
  if (size < 1 || size > kMaxRanks) {
    Fail(size < 1 ? PLAIT_ERROR_INVALID : PLAIT_ERROR_LIMIT, size_name, " is ", size,
         "; use a number from 1 to ", kMaxRanks);
  }
  if (rank < 0 || rank >= size) {
    Fail(PLAIT_ERROR_INVALID, rank_name, " is ", rank, " but ", size_name, " is ", size,
         "; use a rank from 0 to ", size - 1);
  }
}

Launch LaunchFromEnvironment() {
  const std::vector<Claim> all = Claims();
  std::vector<Claim> claims = InnermostClaims(all);
  if (claims.empty() && Environment(kSlurm->rank)) {
    const std::string tasks = Environment("SLURM_NTASKS").value_or("1");
    if (tasks == "1") return Describe({{0, 1}, true}, {});
    Fail(PLAIT_ERROR_INVALID, "SLURM_NTASKS is ", Quote(tasks), ", but a batch script or shell ",
         "runs only once; start the program with srun, or set RANK=0 WORLD_SIZE=1 to run it alone");
  }
  const Claim innermost = claims.empty() ? Claim{kPlain, kPlain->size} : claims.front();
  const int64_t rank = RequireNumber(innermost.launcher->rank);
  const int64_t size = RequireNumber(innermost.size_name);
  CheckPlace(rank, size, innermost.launcher->rank, innermost.size_name);
  for (const Claim& other : claims) {
    if (Agree(std::array{innermost, other})) continue;
    Fail(PLAIT_ERROR_INVALID, "two launchers' variables disagree, ", innermost.ToString(), " and ",
         other.ToString(), "; unset whichever of ", innermost.launcher->rank, " and ",
         other.launcher->rank, " is not this job's");
  }
  // A script may have computed RANK from the variables of the launcher around it.
  claims = {innermost};
  std::ranges::copy_if(all, std::back_inserter(claims), [&](const Claim& claim) {
    return claim.size() == size && !claim.set_by_hand();
  });
  return Describe({{static_cast<int>(rank), static_cast<int>(size)}, true}, claims);
}

Launch LaunchAt(Place place) {
  std::vector<Claim> claims = Claims();
  std::erase_if(claims, [&](const Claim& claim) {
    return claim.rank() != place.rank || claim.size() != place.size;
  });
  return Describe({place}, claims);
}

std::optional<int> LocalRankFromEnvironment() {
  // A script may set RANK from the variables of the launcher around it, and leave LOCAL_RANK out.
  const std::vector<Claim> all = Claims();
  const std::vector<Claim> innermost = InnermostClaims(all);
  std::vector<Claim> claims = innermost;
  std::ranges::copy_if(all, std::back_inserter(claims), [&](const Claim& claim) {
    return Agree(std::array{innermost.front(), claim});
  });
  for (const Claim& claim : claims) {
    const int64_t rank = ParseInteger(Text(claim.launcher->local_rank)).value_or(-1);
    if (rank >= 0 && rank < kMaxRanks) return static_cast<int>(rank);
  }
  return std::nullopt;
}

bool StartedByLauncher() { return !Claims().empty(); }

std::optional<std::string> MasterHost() {
  if (const auto host = Environment("MASTER_ADDR")) return std::string(WithoutBrackets(*host));
  // Under mpirun the step is that of its daemons, which leaves out its own host.
  return FirstSlurmHost(!Environment("OMPI_COMM_WORLD_RANK") && !Environment("MPI_LOCALNRANKS"));
}

HostPort StoreFromEnvironment(const Launch& launch) {
  std::optional<std::string> host = MasterHost();
  // The name may be this host's on the network, or come from an outer job, on another host.
  if (launch.hosts == HostCount::kOne && host != "::1") host = "127.0.0.1";
  if (!host) {
    Fail(PLAIT_ERROR_INVALID, "MASTER_ADDR is not set; set it to the host of rank 0, which is ",
         "127.0.0.1 if all ranks are on this one");
  }
  if (launch.place.rank == 0 && launch.hosts == HostCount::kSeveral && HasArbitrarySlurmLayout() &&
      !Environment("MASTER_ADDR") && Environment("SLURMD_NODENAME").value_or(*host) != *host) {
    Fail(PLAIT_ERROR_INVALID, "with --distribution=arbitrary the other ranks cannot tell where ",
         "rank 0 is; set MASTER_ADDR=", Text("SLURMD_NODENAME"));
  }
  return {*host, PortFromEnvironment(launch)};
}

}  // namespace plait::core
