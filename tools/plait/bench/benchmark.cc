#include "tools/plait/bench/benchmark.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <new>

namespace plait::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBatches = 9;
constexpr double kBatchSeconds = 0.02;

struct Operation {
  const char* name;
  plait_kind kind;
  bool spreads;   // Its input has a block for each rank.
  bool collects;  // Its output has a block for each rank.
  bool in_place;
  // Bus bandwidth over algorithm bandwidth, as nccl-tests defines it, in units of (N - 1) / N; or 0
  // where the two are equal.
  int bus_factor;
};

constexpr auto kOperations = std::to_array<Operation>({
    {"allreduce", PLAIT_ALLREDUCE, false, false, true, 2},
    {"reduce", PLAIT_REDUCE, false, false, false, 0},
    {"broadcast", PLAIT_BROADCAST, false, false, true, 0},
    {"allgather", PLAIT_ALLGATHER, false, true, false, 1},
    {"gather", PLAIT_GATHER, false, true, false, 1},
    {"scatter", PLAIT_SCATTER, true, false, false, 1},
    {"reduce_scatter", PLAIT_REDUCE_SCATTER, true, false, false, 1},
    {"alltoall", PLAIT_ALLTOALL, true, true, false, 1},
    {"sendrecv", PLAIT_SEND, false, false, false, 0},  // From rank 0 to rank 1, and back.
    {"barrier", PLAIT_BARRIER, false, false, true, 0},
});

// One operation at one size.
class Trial {
 public:
  Trial(Library& library, const Operation& operation, uint64_t bytes)
      : library_(library),
        operation_(operation),
        rank_(library.rank()),
        size_(library.size()),
        blocks_(operation.spreads || operation.collects ? size_ : 1),
        count_(bytes == 0 ? 0 : std::max<uint64_t>(1, bytes / sizeof(float) / blocks_)),
        input_count_(operation.spreads ? count_ * size_ : count_),
        output_count_(operation.collects ? count_ * size_ : count_),
        input_(library.Allocate(input_count_)),
        output_(operation.in_place ? input_ : library.Allocate(output_count_)) {}

  uint64_t bytes() const { return count_ * blocks_ * sizeof(float); }

  // The median, over several batches, of the slowest rank's mean.
  double MeasureSeconds() {
    int calls = 1;
    while (calls < (1 << 24) && RunBatch(calls).elapsed < kBatchSeconds) calls *= 2;
    std::array<double, kBatches> means{};
    for (double& mean : means) mean = RunBatch(calls).in_calls / calls;
    std::ranges::sort(means);
    return means[kBatches / 2];
  }

  // Makes one call on fresh data. True if every rank got the right result.
  bool Verify() {
    std::vector<float> data(std::max(input_count_, output_count_), -1.0F);
    library_.Copy(output_.get(), data.data(), output_count_);
    for (uint64_t i = 0; i < input_count_; ++i) data[i] = Value(rank_, i);
    library_.Copy(input_.get(), data.data(), input_count_);
    Call();
    library_.Finish();
    library_.Copy(data.data(), output_.get(), output_count_);
    uint64_t at = HasOutput() ? 0 : output_count_;
    while (at < output_count_ && data[at] == Expected(at)) ++at;
    if (at < output_count_) {
      std::fprintf(stderr,
                   "%s of %" PRIu64 " bytes is wrong on rank %d: element %" PRIu64
                   " is %g, not %g\n",
                   operation_.name, bytes(), rank_, at, data[at], Expected(at));
    }
    return library_.Max(at < output_count_ ? 1 : 0) == 0;
  }

 private:
  struct Seconds {
    double elapsed;
    double in_calls;
  };

  // The sum of element `index` over some ranks. 16-bit elements are 0 or 1, so sums are exact.
  float Value(int first_rank, uint64_t index, int ranks = 1) const {
    const plait_type type = library_.type();
    std::array<uint32_t, 2> sums{};
    for (int rank = first_rank; rank < first_rank + ranks; ++rank) {
      const uint32_t whole = (index + 17 * rank) % 251;
      sums[0] += type == PLAIT_FLOAT32 ? whole : whole % 2;
      sums[1] += whole / 2 % 2;
    }
    if (type == PLAIT_FLOAT32) return static_cast<float>(sums[0]);
    const auto encode = [&](uint32_t sum) {
      const auto bits = std::bit_cast<uint32_t>(static_cast<float>(sum));
      constexpr uint32_t kBiasGap = (127 - 15) << 10;
      return type == PLAIT_BFLOAT16 || sum == 0 ? bits >> 16 : (bits >> 13) - kBiasGap;
    };
    return std::bit_cast<float>(encode(sums[0]) | encode(sums[1]) << 16);
  }

  bool HasOutput() const {
    const bool rooted = operation_.kind == PLAIT_REDUCE || operation_.kind == PLAIT_GATHER;
    return operation_.kind == PLAIT_SEND ? rank_ < 2 : !rooted || rank_ == 0;
  }

  float Expected(uint64_t index) const {
    const uint64_t position = index % count_ + (operation_.spreads ? rank_ * count_ : 0);
    if (operation_.collects) return Value(static_cast<int>(index / count_), position);
    if (operation_.kind == PLAIT_SEND) return Value(1 - rank_, position);
    if (operation_.kind == PLAIT_BROADCAST || operation_.kind == PLAIT_SCATTER) {
      return Value(0, position);
    }
    return Value(0, position, size_);
  }

  void Call() {
    if (operation_.kind != PLAIT_SEND) {
      library_.Run(operation_.kind, input_.get(), output_.get(), count_, 0);
    } else if (rank_ < 2) {
      if (rank_ == 0) library_.Run(PLAIT_SEND, input_.get(), nullptr, count_, 1);
      library_.Run(PLAIT_RECV, nullptr, output_.get(), count_, 1 - rank_);
      if (rank_ == 1) library_.Run(PLAIT_SEND, input_.get(), nullptr, count_, 0);
    }
  }

  // An unchanged source would stay in its readers' caches, so it is rewritten before each call,
  // outside the clock. An allreduce in place rewrites its own. On a device, calls follow each other
  // on a stream.
  Seconds RunBatch(int calls) {
    library_.Run(PLAIT_BARRIER, nullptr, nullptr, 0, 0);
    library_.Finish();
    const Clock::time_point start = Clock::now();
    std::chrono::duration<double> rewriting{};
    const bool rewrites = !library_.on_device() && operation_.kind != PLAIT_ALLREDUCE &&
                          operation_.kind != PLAIT_BARRIER;
    for (int call = 0; call < calls; ++call) {
      if (rewrites) {
        const Clock::time_point before = Clock::now();
        std::fill_n(input_.get(), input_count_, static_cast<float>(call));
        rewriting += Clock::now() - before;
      }
      Call();
    }
    library_.Finish();
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    return {library_.Max(elapsed.count()), library_.Max((elapsed - rewriting).count())};
  }

  Library& library_;
  const Operation& operation_;
  int rank_;
  int size_;
  uint64_t blocks_;
  uint64_t count_;
  uint64_t input_count_;
  uint64_t output_count_;
  std::shared_ptr<float[]> input_;
  std::shared_ptr<float[]> output_;
};

void PrintRow(const Operation& operation, uint64_t bytes, double seconds, int ranks, bool csv) {
  const double trips = operation.kind == PLAIT_SEND ? 2 : 1;
  const double algorithm = trips * static_cast<double>(bytes) / seconds / 1e9;
  const double bus = operation.bus_factor == 0
                         ? algorithm
                         : algorithm * operation.bus_factor * (ranks - 1) / ranks;
  std::printf(
      csv ? "%s,%" PRIu64 ",%.3f,%.6f,%.6f\n" : "%-15s %12" PRIu64 " %14.3f %12.3f %12.3f\n",
      operation.name, bytes, seconds * 1e6, algorithm, bus);
  std::fflush(stdout);
}

}  // namespace

std::shared_ptr<float[]> Library::Allocate(uint64_t count) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 4096, std::max<uint64_t>(count, 1) * sizeof(float)) != 0) {
    throw std::bad_alloc();
  }
  return {static_cast<float*>(memory), std::free};
}

std::vector<const char*> OperationNames() {
  std::vector<const char*> names(kOperations.size());
  std::ranges::transform(kOperations, names.begin(), &Operation::name);
  return names;
}

Settings PeerSettings(const std::vector<std::string>& arguments) {
  if (arguments.size() < 3 ||
      std::ranges::count(kOperations, arguments[1], &Operation::name) == 0) {
    std::fputs("Usage: PROGRAM OPERATION BYTES...\n", stderr);
    std::exit(2);
  }
  Settings settings{.operations = {arguments[1]}, .csv = true};
  for (size_t i = 2; i < arguments.size(); ++i) settings.sizes.push_back(std::stoull(arguments[i]));
  return settings;
}

bool RunBenchmark(Library& library, const Settings& settings) {
  if (library.rank() == 0) {
    std::printf(settings.csv ? "%s,%s,%s,%s,%s\n" : "%-15s %12s %14s %12s %12s\n", "op", "bytes",
                "microseconds", "algbw_GBps", "busbw_GBps");
  }
  for (const std::string& name : settings.operations) {
    const Operation& operation = *std::ranges::find(kOperations, name, &Operation::name);
    for (const uint64_t bytes :
         operation.kind == PLAIT_BARRIER ? std::vector<uint64_t>{0} : settings.sizes) {
      Trial trial(library, operation, bytes);
      if (!trial.Verify()) return false;
      const double seconds = trial.MeasureSeconds();
      if (!trial.Verify()) return false;
      if (library.rank() == 0) {
        PrintRow(operation, trial.bytes(), seconds, library.size(), settings.csv);
      }
    }
  }
  return true;
}

}  // namespace plait::bench
