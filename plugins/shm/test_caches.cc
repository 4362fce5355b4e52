// This takes the place of test_memory_model.cc, and is linked with --wrap=memcpy.
#include "plugins/shm/test_caches.h"

#include <algorithm>
#include <bitset>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/kernels/kernels.h"
#include "plugins/shm/layout.h"

namespace plait::shm {
namespace {

constexpr uintptr_t kLineBytes = 64;

class Caches {
 public:
  explicit Caches(std::span<const Locality> localities)
      : localities_(localities), neighbors_(localities.size()) {
    traffic.moved.resize(localities.size());
    for (size_t a = 0; a < localities.size(); ++a) {
      for (size_t b = 0; b < localities.size(); ++b) {
        neighbors_[a][b] = localities[a].l3_cache == localities[b].l3_cache;
      }
    }
  }

  void Touch(int core, uintptr_t start, uint64_t bytes, bool writes) {
    for (uintptr_t at = start / kLineBytes; at * kLineBytes < start + bytes; ++at) {
      Line& line = pages_[at / 64][at % 64];
      if (line.writer >= 0 && !line.holders[core]) Fetch(core, line);
      if (writes) line = {core};
      line.holders[core] = true;
    }
  }

  Traffic traffic;

 private:
  struct Line {
    int writer = -1;
    std::bitset<kMaxRanks> holders{};
  };

  void Fetch(int core, const Line& line) {
    ++traffic.moved[core];
    const Locality& from = localities_[line.writer];
    const Locality& to = localities_[core];
    if (from.numa_node == to.numa_node || (line.holders & neighbors_[core]).any()) return;
    ++traffic.crossed;
    if (from.package != to.package) ++traffic.into_package.at(to.package);
  }

  std::span<const Locality> localities_;
  std::vector<std::bitset<kMaxRanks>> neighbors_;
  std::unordered_map<uintptr_t, std::array<Line, 64>> pages_;
};

std::optional<Caches> caches;
const TestHost* current_host = nullptr;
int current_rank = -1;  // Only while shm's code runs.

void Touch(const void* start, uint64_t bytes, bool writes) {
  if (current_rank < 0 || !caches || bytes == 0) return;
  const auto address = reinterpret_cast<uintptr_t>(start);
  for (const Bytes shared : {current_host->segment, current_host->heap}) {
    if (address - reinterpret_cast<uintptr_t>(shared.data()) >= shared.size()) continue;
    const int rank = std::exchange(current_rank, -1);
    caches->Touch(rank, address, bytes, writes);
    current_rank = rank;
  }
}

// shm keeps a kernel for as long as the type stays, so this one serves float32 sums alone.
void CountedSum(const void* const* inputs, uint32_t input_count, void* const* outputs,
                uint32_t output_count, uint64_t count, uint32_t divisor, double scale) {
  for (const void* input : std::span(inputs, input_count)) Touch(input, 4 * count, false);
  for (const void* output : std::span(outputs, output_count)) Touch(output, 4 * count, true);
  core::FindKernel(PLAIT_FLOAT32, PLAIT_SUM)(inputs, input_count, outputs, output_count, count,
                                             divisor, scale);
}

}  // namespace

SimulatedJob::SimulatedJob(std::vector<Locality> localities) : host(std::move(localities)) {
  current_host = &host;
  host.reduce_kernel = [](plait_type type, plait_reduction reduction) {
    const bool counts = type == PLAIT_FLOAT32 && reduction == PLAIT_SUM;
    return counts ? CountedSum : core::FindKernel(type, reduction);
  };
  host.wide_kernel = core::FindWideKernel;
}

SimulatedJob::~SimulatedJob() { caches.reset(); }

bool SimulatedJob::Run(std::deque<Task>& tasks) {
  while (std::ssize(ranks_) < host.ranks()) ranks_.emplace_back(static_cast<int>(ranks_.size()));
  for (current_rank = 0; current_rank < host.ranks(); ++current_rank) {
    ranks_[current_rank].Post(tasks[current_rank]);
  }
  const auto pending = [](const Task& task) { return task.status == PLAIT_PENDING; };
  // A relay does not report its work, and the tree is no deeper than this.
  for (int idle = 0; idle <= Tree::kMaxDepth && std::ranges::any_of(tasks, pending); ++idle) {
    for (current_rank = 0; current_rank < host.ranks(); ++current_rank) {
      if (ranks_[current_rank].Progress()) idle = 0;
    }
  }
  current_rank = -1;
  return std::ranges::none_of(tasks, pending);
}

void SimulatedJob::StartCounting() { caches.emplace(host.localities); }

Traffic SimulatedJob::TakeTraffic() {
  return std::exchange(caches.value().traffic, {std::vector<uint64_t>(host.ranks())});
}

namespace model {

uint64_t Load(const void* word, std::memory_order /*order*/, std::source_location /*at*/) {
  Touch(word, 1, false);
  return *static_cast<const uint64_t*>(word);
}

// Each 32-bit word that a collective uses has a cache line to itself.
void Store(const void* word, uint64_t value, std::memory_order /*order*/,
           std::source_location /*at*/) {
  Touch(word, 1, true);
  *static_cast<uint64_t*>(const_cast<void*>(word)) = value;
}

// No rank sleeps here.
uint64_t Modify(const void* /*word*/, uint64_t /*keep*/, uint64_t /*set*/) { Fail("a rank slept"); }
void Ring(int /*rank*/) { Fail("a rank slept"); }
void ClearRings() { Fail("a rank slept"); }

void Fail(const std::string& why) {
  std::fprintf(stderr, "%s\n", why.c_str());
  std::abort();
}

}  // namespace model

void Fence(std::memory_order /*order*/, std::source_location /*at*/) {}

}  // namespace plait::shm

// NOLINTBEGIN(bugprone-reserved-identifier, misc-use-internal-linkage): the linker's names.
extern "C" void* __real_memcpy(void* to, const void* from, size_t bytes);
extern "C" void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  plait::shm::Touch(from, bytes, false);
  plait::shm::Touch(to, bytes, true);
  return __real_memcpy(to, from, bytes);
}
// NOLINTEND(bugprone-reserved-identifier, misc-use-internal-linkage)
