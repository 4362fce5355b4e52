#include "tools/plait/bench/benchmark.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <sstream>

#include "tools/plait/bench/timing.h"

namespace plait::bench {
namespace {

// Elements repeat with this period, a prime, so that a misplaced block shows.
constexpr uint64_t kPeriod = 251;
using Pattern = std::array<float, kPeriod>;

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
class Trial final : public Workload {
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

  void Rewrite() override {
    const bool from_root = operation_.kind == PLAIT_BROADCAST || operation_.kind == PLAIT_SCATTER;
    if (from_root && rank_ != 0) return;
    // A normal number in every type. Fixed runs become vector stores at any level of optimization.
    const auto value = std::bit_cast<float>(0x3c003c00U + ++rewrites_ % 256);
    constexpr uint64_t kRun = 16;
    float* const data = input_.get();
    uint64_t at = 0;
    for (; at + kRun <= input_count_; at += kRun) {
#pragma GCC unroll 16
      for (uint64_t i = 0; i < kRun; ++i) data[at + i] = value;
    }
    std::fill(data + at, data + input_count_, value);
  }

  void Call() override {
    if (operation_.kind != PLAIT_SEND) {
      library_.Run(operation_.kind, input_.get(), output_.get(), count_, 0);
    } else if (rank_ < 2) {
      if (rank_ == 0) library_.Run(PLAIT_SEND, input_.get(), nullptr, count_, 1);
      library_.Run(PLAIT_RECV, nullptr, output_.get(), count_, 1 - rank_);
      if (rank_ == 1) library_.Run(PLAIT_SEND, input_.get(), nullptr, count_, 0);
    }
  }

  // Makes one call on fresh data. True if every rank got the right result.
  bool Verify() {
    // Only a device's buffers need a copy on the host.
    std::vector<float> copy(library_.on_device() ? std::max(input_count_, output_count_) : 0);
    float* const input = copy.empty() ? input_.get() : copy.data();
    float* const output = copy.empty() ? output_.get() : copy.data();
    std::fill_n(output, output_count_, -1.0F);
    if (!copy.empty()) library_.Copy(output_.get(), output, output_count_);
    Pattern own{};
    for (uint64_t i = 0; i < kPeriod; ++i) own[i] = Value(rank_, i);
    for (uint64_t at = 0; at < input_count_; at += kPeriod) {
      std::copy_n(own.begin(), std::min(kPeriod, input_count_ - at), input + at);
    }
    if (!copy.empty()) library_.Copy(input_.get(), input, input_count_);
    Call();
    library_.Finish();
    if (!copy.empty()) library_.Copy(output, output_.get(), output_count_);
    const uint64_t at = HasOutput() ? FindWrong(output) : output_count_;
    if (at < output_count_) {
      std::fprintf(stderr,
                   "%s of %" PRIu64 " bytes is wrong on rank %d: element %" PRIu64
                   " is %g, not %g\n",
                   operation_.name, bytes(), rank_, at, output[at], Expected(at));
    }
    return library_.Max(at < output_count_ ? 1 : 0) == 0;
  }

 private:
  // The sum of element `index` over some ranks. 16-bit elements are 0 or 1, so sums are exact.
  float Value(int first_rank, uint64_t index, int ranks = 1) const {
    const plait_type type = library_.type();
    std::array<uint32_t, 2> sums{};
    for (int rank = first_rank; rank < first_rank + ranks; ++rank) {
      const uint32_t whole = (index + 17 * rank) % kPeriod;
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

  // The index of the first wrong element, or else the output's length.
  uint64_t FindWrong(const float* output) const {
    for (uint64_t block = 0; block < output_count_; block += count_) {
      Pattern expected{};
      for (uint64_t i = 0; i < std::min(kPeriod, count_); ++i) expected[i] = Expected(block + i);
      for (uint64_t at = 0; at < count_; at += kPeriod) {
        const float* const start = output + block + at;
        const float* const end = start + std::min(kPeriod, count_ - at);
        const float* const wrong = std::mismatch(start, end, expected.begin()).first;
        if (wrong != end) return wrong - output;
      }
    }
    return output_count_;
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
  uint32_t rewrites_ = 0;
};

void PrintRow(const Operation& operation, uint64_t bytes, Measurement measured, int ranks,
              const Settings& settings) {
  const double seconds = measured.seconds;
  const double trips = operation.kind == PLAIT_SEND ? 2 : 1;
  const double algorithm = trips * static_cast<double>(bytes) / seconds / 1e9;
  const double bus = operation.bus_factor == 0
                         ? algorithm
                         : algorithm * operation.bus_factor * (ranks - 1) / ranks;
  std::printf(
      settings.csv ? "%s,%" PRIu64 ",%.3f,%.6f,%.6f" : "%-15s %12" PRIu64 " %14.3f %12.3f %12.3f",
      operation.name, bytes, seconds * 1e6, algorithm, bus);
  if (settings.distance)
    std::printf(settings.csv ? ",%.1f" : " %12.1f", measured.distance_nanoseconds);
  std::puts("");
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
  Settings settings{.csv = true};
  std::istringstream names(arguments.size() > 1 ? arguments[1] : "");
  bool understood = true;
  for (std::string name; std::getline(names, name, ',');) {
    understood &= std::ranges::count(kOperations, name, &Operation::name) != 0;
    settings.operations.push_back(name);
  }
  for (size_t i = 2; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    const std::string value = argument.substr(argument.find('=') + 1);
    if (argument.starts_with("--batches=")) {
      settings.batches = std::stoi(value);
    } else if (argument.starts_with("--batch-ms=")) {
      settings.batch_milliseconds = std::stoi(value);
    } else if (argument.starts_with("--late-us=")) {
      settings.late_microseconds = std::stoi(value);
    } else if (argument == "--cold") {
      settings.cold = true;
    } else if (argument == "--distance") {
      settings.distance = true;
    } else if (argument == "--memory=shared") {
      settings.shared = true;
    } else if (argument.starts_with("-")) {
      understood = false;
    } else {
      settings.sizes.push_back(std::stoull(argument));
    }
  }
  if (!understood || settings.sizes.empty() || settings.batches < 1) {
    std::fputs("Usage: PROGRAM OPERATION,... BYTES... [FLAG]...\n", stderr);
    std::exit(2);
  }
  return settings;
}

bool RunBenchmark(Library& library, const Settings& settings) {
  Timer timer(library, settings);
  if (library.rank() == 0) {
    std::printf(settings.csv ? "%s,%s,%s,%s,%s" : "%-15s %12s %14s %12s %12s", "op", "bytes",
                "microseconds", "algbw_GBps", "busbw_GBps");
    if (settings.distance) std::printf(settings.csv ? ",%s" : " %12s", "distance_ns");
    std::puts("");
  }
  for (const std::string& name : settings.operations) {
    const Operation& operation = *std::ranges::find(kOperations, name, &Operation::name);
    for (const uint64_t bytes :
         operation.kind == PLAIT_BARRIER ? std::vector<uint64_t>{0} : settings.sizes) {
      Trial trial(library, operation, bytes);
      if (!trial.Verify()) return false;
      const Measurement measured = timer.Measure(trial);
      if (!trial.Verify()) return false;
      if (library.rank() == 0) {
        PrintRow(operation, trial.bytes(), measured, library.size(), settings);
      }
    }
  }
  return true;
}

}  // namespace plait::bench
