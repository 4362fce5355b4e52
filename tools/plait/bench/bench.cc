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
DEFINE_bool(csv, false, "Print comma-separated values.");

namespace plait::tools {
namespace {

// Set in the child processes that are the ranks.
constexpr const char* kRankVariable = "PLAIT_BENCH_RANK";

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

bool RunRank(const GroupConfig& config, const bench::Settings& settings, bool shared) {
  Group group = Group::Create(config);
  const plait_memory_provider* const provider = FindProvider(config.backend, FLAGS_provider);
  if (provider == nullptr) {
    PlaitLibrary library(std::move(group), shared);
    return bench::RunBenchmark(library, settings);
  }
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
  bench::Settings settings{.csv = FLAGS_csv};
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
  for (const char* name : {"ranks", "ops", "sizes", "type", "memory", "provider", "options"}) {
    const gflags::CommandLineFlagInfo flag = gflags::GetCommandLineFlagInfoOrDie(name);
    if (!flag.is_default) flags.push_back("--" + flag.name + "=" + flag.current_value);
  }
  return flags;
}

}  // namespace

int Bench(Arguments arguments) {
  const std::vector<std::string> backends = ListBackends(ParseArguments(
      arguments,
      {.synopsis = "plait bench BACKEND|PATH... [--ranks=2] [--ops=allreduce,...] "
                   "[--sizes=64,4K,1M] [--memory=plain|shared] [--csv] [--report=FILE.html]",
       .description = "Times collectives on each backend, and checks their results. Under mpirun, "
                      "torchrun or srun\nit joins the job.",
       .flags = {"ranks", "ops", "sizes", "type", "memory", "provider", "options", "csv", "report"},
       .fewest_operands = 1,
       .most_operands = SIZE_MAX}));
  const std::optional<Launched> launched = Launched::Find();
  const int ranks = launched ? launched->size : ParseRankCount("ranks", FLAGS_ranks);
  if (launched && !gflags::GetCommandLineFlagInfoOrDie("ranks").is_default &&
      ParseRankCount("ranks", FLAGS_ranks) != ranks) {
    throw CannotRun("--ranks is " + FLAGS_ranks + ", but the launcher started " +
                    std::to_string(ranks) + "; leave it out");
  }
  const bool shared = ParseChoice("memory", FLAGS_memory, std::array{"plain", "shared"}) == 1;
  const bench::Settings settings = ReadSettings(ranks, launched ? 1 : ranks);
  if (backends.size() > 1 || !FLAGS_report.empty()) {
    return Compare(
        {backends, GivenFlags(), ranks, FLAGS_csv, !launched || launched->rank == 0, FLAGS_report});
  }
  const std::string& backend = backends.front();
  GroupConfig config{.backend = backend, .options = FLAGS_options};

  if (launched || std::getenv(kRankVariable) != nullptr) {
    try {
      return RunRank(config, settings, shared) ? 0 : kExitFailed;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "plait: %s\n", Printable(error.what()).c_str());
      return kExitFailed;
    }
  }

  // A group of one finds a bad backend or option once, and not on every rank.
  config.size = 1;
  config.rendezvous = "tcp://127.0.0.1:0";
  Group::Create(config);
  CheckDevices(backend, ranks, shared);
  JobOptions job{
      .ranks = ranks,
      .command = {OwnPath(), "bench"},
      .label_output = false,
      .pin = ranks <= std::ssize(UsableCpus()) && FindProvider(backend, FLAGS_provider) == nullptr};
  job.command.insert(job.command.end(), arguments.begin(), arguments.end());
  setenv(kRankVariable, "1", 1);
  return RunJob(job) == 0 ? 0 : kExitFailed;
}

}  // namespace plait::tools
