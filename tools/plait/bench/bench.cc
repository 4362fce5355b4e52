#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include <gflags/gflags.h>

#include "plait/plait.hpp"
#include "tools/plait/bench/comparison.h"
#include "tools/plait/bench/device_library.h"
#include "tools/plait/subcommands.h"
#include "tools/support/arguments.h"
#include "tools/support/child.h"
#include "tools/support/job.h"
#include "tools/support/launched.h"

DEFINE_string(ranks, "2", "The number of ranks. They are pinned if there are enough processors.");
DEFINE_string(ops, "allreduce", "Operations to time, or all.");
DEFINE_string(sizes, "64,4K,64K,1M,16M,64M", "Sizes of a rank's largest buffer.");
DEFINE_string(type, "float32", "float32, or on the host float16 or bfloat16.");
DEFINE_string(memory, "plain", "plain for ordinary buffers, or shared for plait_alloc.");
DEFINE_string(provider, "",
              "Use this backend's devices. By default, the backend's own if it has any.");
DEFINE_string(options, "", "The group's options: key=value,key=value.");
DEFINE_string(report, "", "Also plot latency and bandwidth in this .html file.");
DEFINE_int32(late_us, 0, "The ranks take turns to arrive this many microseconds late.");
DEFINE_bool(cold, false, "Each rank empties its caches before each call.");
DEFINE_bool(distance, false,
            "Add a column for a cache line's trip between the first and last ranks.");
DEFINE_int32(cores_per_rank, 1, "Pin each rank to this many processors.");
DEFINE_int32(batches, 9, "A figure is the median of this many batches.");
DEFINE_int32(batch_ms, 20, "The least length of a batch of back-to-back calls.");
DEFINE_bool(csv, false, "Print comma-separated values.");

namespace plait::tools {
namespace {

// Set in the child processes that are the ranks.
constexpr const char* kRankVariable = "PLAIT_BENCH_RANK";

// The flags that each backend's own run takes, when there are several.
constexpr std::array kRunFlags{"ranks",    "ops",     "sizes",   "type", "memory",
                               "provider", "options", "late_us", "cold", "cores_per_rank",
                               "batches",  "batch_ms"};

int InRange(const std::string& flag, int value, int least, int most) {
  if (value >= least && value <= most) return value;
  throw CannotRun(flag + " is " + std::to_string(value) + "; give a number from " +
                  std::to_string(least) + " to " + std::to_string(most));
}

bool NeedsOneHost() { return FLAGS_late_us > 0 || FLAGS_cold || FLAGS_distance; }

void CheckOneHost(bench::Library& library) {
  const double host = static_cast<uint32_t>(std::hash<std::string>()(HostIdentity()));
  if (library.Max(host) + library.Max(-host) == 0) return;
  throw CannotRun("--late-us, --cold and --distance need all ranks on one host");
}

// Threads that the rank starts later inherit this.
void PinToSeveralCores(int rank) {
  const std::vector<int> cpus = UsableCpus();
  cpu_set_t own;
  CPU_ZERO(&own);
  for (int i = 0; i < FLAGS_cores_per_rank; ++i)
    CPU_SET(cpus.at(rank * FLAGS_cores_per_rank + i), &own);
  if (sched_setaffinity(0, sizeof(own), &own) != 0) throw CannotRun("cannot pin a rank");
}

void CheckCores(int ranks, bool launched) {
  const auto cpus = static_cast<int>(UsableCpus().size());
  if (FLAGS_cores_per_rank == 1) return;
  if (launched) throw CannotRun("the launcher places the ranks; leave --cores-per-rank out");
  InRange("--cores-per-rank", FLAGS_cores_per_rank, 1, std::max(1, cpus / ranks));
}

plait_type ChosenType() {
  constexpr std::array kTypes{PLAIT_FLOAT32, PLAIT_FLOAT16, PLAIT_BFLOAT16};
  return kTypes[ParseChoice("type", FLAGS_type, std::array{"float32", "float16", "bfloat16"})];
}

class PlaitLibrary final : public bench::Library {
 public:
  PlaitLibrary(Group group, bool shared)
      : Library(group.rank(), group.size()), group_(std::move(group)), shared_(shared) {}

  plait_type type() const override { return type_; }

  std::shared_ptr<float[]> Allocate(uint64_t count) override {
    return shared_ ? plait::Allocate<float>(count) : Library::Allocate(count);
  }

  void Run(plait_kind kind, const float* input, float* output, uint64_t count, int peer) override {
    op_.kind = kind;
    op_.Buffers(input, output, type_ == PLAIT_FLOAT32 ? count : 2 * count, type_).Peer(peer);
    Check(plait_group_run(group_.get(), &op_, nullptr));
  }

  double Max(double value) override {
    group_.Run(Allreduce(&value, &value, 1, PLAIT_MAX));
    return value;
  }

 private:
  Group group_;
  bool shared_;
  plait_type type_ = ChosenType();
  Op op_{PLAIT_BARRIER};
};

class PlaitOnDevice final : public bench::DeviceLibrary {
 public:
  using DeviceLibrary::DeviceLibrary;

  void Run(plait_kind kind, const float* input, float* output, uint64_t count, int peer) override {
    last_ = group().Post(device().Place(Op(kind)).Buffers(input, output, count).Peer(peer));
    last_->WaitEnqueued();
  }

  void Finish() override {
    if (last_) last_->Wait();
    DeviceLibrary::Finish();
  }

  double Max(double value) override {
    device().CopyNow(word_.get(), &value, sizeof(value));
    auto* const word = reinterpret_cast<double*>(word_.get());
    group().Run(device().Place(Allreduce(word, word, 1, PLAIT_MAX)));
    device().CopyNow(&value, word, sizeof(value));
    return value;
  }

 private:
  std::optional<Request> last_;
  std::shared_ptr<std::byte[]> word_ = device().Allocate(sizeof(double));
};

bool RunRank(const GroupConfig& config, const bench::Settings& settings) {
  Group group = Group::Create(config);
  const plait_memory_provider* const provider = FindProvider(config.backend, FLAGS_provider);
  if (provider == nullptr) {
    PlaitLibrary library(std::move(group), settings.shared);
    if (NeedsOneHost()) CheckOneHost(library);
    return bench::RunBenchmark(library, settings);
  }
  if (NeedsOneHost()) throw CannotRun("--late-us, --cold and --distance are for host memory");
  if (group.rank() == 0) {
    std::fprintf(stderr, "On %s.\n", Printable(DescribeDevices(*provider)).c_str());
  }
  PlaitOnDevice library(std::move(group), provider);
  return bench::RunBenchmark(library, settings);
}

void CheckDevices(const std::string& backend, int ranks, bool shared) {
  const plait_memory_provider* const provider = FindProvider(backend, FLAGS_provider);
  if (provider == nullptr) return;
  if (ChosenType() != PLAIT_FLOAT32) throw CannotRun("--type is for host memory; leave it out");
  if (shared) throw CannotRun("--memory=shared is for host memory; leave it out");
  if (CountDevices(*provider) < ranks) {
    throw CannotRun("each rank takes a device, but this machine has " + DescribeDevices(*provider));
  }
}

// Under a launcher, other ranks may be on other hosts.
bench::Settings ReadSettings(int ranks, int ranks_here) {
  bench::Settings settings{
      .csv = FLAGS_csv,
      .shared = ParseChoice("memory", FLAGS_memory, std::array{"plain", "shared"}) == 1,
      .batches = InRange("--batches", FLAGS_batches, 1, 10'000),
      .batch_milliseconds = InRange("--batch-ms", FLAGS_batch_ms, 1, 60'000),
      .late_microseconds = InRange("--late-us", FLAGS_late_us, 0, 10'000'000),
      .cold = FLAGS_cold,
      .distance = FLAGS_distance};
  const std::vector<const char*> known = bench::OperationNames();
  for (const std::string& name : ParseList("ops", FLAGS_ops)) {
    if (name != "all") {
      settings.operations.emplace_back(known[ParseChoice("ops", name, known)]);
      if (name == "sendrecv" && ranks < 2) throw CannotRun("sendrecv needs --ranks=2 or more");
      continue;
    }
    std::ranges::copy_if(known, std::back_inserter(settings.operations),
                         [&](std::string_view each) { return ranks > 1 || each != "sendrecv"; });
  }
  if (ChosenType() != PLAIT_FLOAT32 && ranks > 256) {
    throw CannotRun("16-bit sums are checked up to 256 ranks; leave --type out");
  }
  for (const std::string& size : ParseList("sizes", FLAGS_sizes)) {
    Check(plait_size_parse(size.c_str(), &settings.sizes.emplace_back()));
    // Each rank has an input, an output, and a copy to check.
    const uint64_t largest =
        uint64_t{1} * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 3 / ranks_here;
    if (settings.sizes.back() > largest) {
      throw CannotRun("--sizes has \"" + size + "\", but this machine has memory for " +
                      std::to_string(largest >> 20) + "M at most");
    }
  }
  return settings;
}

// Splits operands at commas, except one that is an existing path.
std::vector<std::string> ListBackends(const std::vector<std::string>& operands) {
  std::vector<std::string> backends;
  for (const std::string& operand : operands) {
    if (operand.find(',') == std::string::npos || access(operand.c_str(), F_OK) == 0) {
      backends.push_back(operand);
      continue;
    }
    std::istringstream list(operand);
    for (std::string item; std::getline(list, item, ',');) {
      if (!Fold(item).empty()) backends.push_back(item);
    }
  }
  if (backends.empty()) throw CannotRun("name a backend");
  return backends;
}

std::vector<std::string> GivenFlags() {
  std::vector<std::string> flags;
  for (const char* name : kRunFlags) {
    const gflags::CommandLineFlagInfo flag = gflags::GetCommandLineFlagInfoOrDie(name);
    if (!flag.is_default) flags.push_back("--" + flag.name + "=" + flag.current_value);
  }
  return flags;
}

}  // namespace

int Bench(Arguments arguments) {
  std::vector<const char*> flags(kRunFlags.begin(), kRunFlags.end());
  flags.insert(flags.end(), {"distance", "csv", "report"});
  const std::vector<std::string> backends = ListBackends(ParseArguments(
      arguments,
      {.synopsis = "plait bench BACKEND|PATH... [--ranks=2] [--ops=allreduce,...] "
                   "[--sizes=64,4K,1M] [--memory=plain|shared] [--csv] [--report=FILE.html]",
       .description = "Times collectives on each backend, and checks their results. Under mpirun, "
                      "torchrun or srun\nit joins the job.",
       .flags = flags,
       .fewest_operands = 1,
       .most_operands = SIZE_MAX}));
  const std::optional<Launched> launched = Launched::Find();
  const int ranks = launched ? launched->size : ParseRankCount("ranks", FLAGS_ranks);
  if (launched && !gflags::GetCommandLineFlagInfoOrDie("ranks").is_default &&
      ParseRankCount("ranks", FLAGS_ranks) != ranks) {
    throw CannotRun("--ranks is " + FLAGS_ranks + ", but the launcher started " +
                    std::to_string(ranks) + "; leave it out");
  }
  const bool own_rank = std::getenv(kRankVariable) != nullptr;
  CheckCores(ranks, launched && !own_rank);
  const bench::Settings settings = ReadSettings(ranks, launched ? 1 : ranks);
  if (backends.size() > 1 || !FLAGS_report.empty()) {
    if (FLAGS_distance) throw CannotRun("--distance takes one backend, and no --report");
    return Compare(
        {backends, GivenFlags(), ranks, FLAGS_csv, !launched || launched->rank == 0, FLAGS_report});
  }
  const std::string& backend = backends.front();
  GroupConfig config{.backend = backend, .options = FLAGS_options};

  if (launched || own_rank) {
    try {
      if (FLAGS_cores_per_rank > 1) PinToSeveralCores(launched ? launched->rank : 0);
      return RunRank(config, settings) ? 0 : kExitFailed;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "plait: %s\n", Printable(error.what()).c_str());
      return kExitFailed;
    }
  }

  // A group of one finds a bad backend or option once, and not on every rank.
  config.size = 1;
  config.rendezvous = "tcp://127.0.0.1:0";
  Group::Create(config);
  CheckDevices(backend, ranks, settings.shared);
  JobOptions job{.ranks = ranks,
                 .command = {OwnPath(), "bench"},
                 .label_output = false,
                 .pin = FLAGS_cores_per_rank == 1 && ranks <= std::ssize(UsableCpus()) &&
                        FindProvider(backend, FLAGS_provider) == nullptr};
  job.command.insert(job.command.end(), arguments.begin(), arguments.end());
  setenv(kRankVariable, "1", 1);
  return RunJob(job) == 0 ? 0 : kExitFailed;
}

}  // namespace plait::tools
