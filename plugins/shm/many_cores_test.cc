// shm on hwloc's synthetic machines: its trees, its results, and the cache lines that it moves. The
// lines are simulated (see test_caches.h), and the table of them is that of docs/performance.md.
#include <bit>
#include <cstdlib>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "plugins/shm/layout.h"
#include "plugins/shm/machine.h"
#include "plugins/shm/test_caches.h"
#include "testing/conformance/reference.h"

namespace plait::shm {
namespace {

using Lists = std::vector<std::vector<int>>;

// Rank i may run on the processors in `bindings[i]`. `machine` is as for `lstopo --input`.
std::vector<Locality> Bound(const char* description, const Lists& bindings) {
  setenv("HWLOC_SYNTHETIC", description, 1);
  const Machine machine;
  unsetenv("HWLOC_SYNTHETIC");
  std::vector<Locality> localities;
  for (const std::vector<int>& binding : bindings) {
    cpu_set_t cpus{};
    for (const int cpu : binding) CPU_SET(cpu, &cpus);
    localities.push_back(machine.LocalityOf(cpus));
  }
  return localities;
}

// A rank for each core. `cyclic` deals them to the two packages in turn, as Slurm does.
Lists OneEach(int cores, bool cyclic = false) {
  Lists bindings(cores);
  for (int rank = 0; rank < cores; ++rank) {
    bindings[rank] = {cyclic ? rank % 2 * cores / 2 + rank / 2 : rank};
  }
  return bindings;
}

TEST(Tree, FollowsTheMachine) {
  const auto shape = [](const char* machine, const Lists& bindings) {
    return Tree(Bound(machine, bindings)).Describe();
  };
  EXPECT_EQ(shape("pack:2 [numa] pu:2", {{0}, {2}}), "(0 1)");
  EXPECT_EQ(shape("pack:2 [numa] pu:2", OneEach(4, true)), "((0 2) (1 3))");
  EXPECT_EQ(shape("pack:2 [numa] pu:2", {{3}, {0}, {2}}), "((0 2) 1)");
  EXPECT_EQ(shape("pack:2 [numa] pu:2(indexes=0,2,1,3)", OneEach(4)), "((0 2) (1 3))");
  EXPECT_EQ(shape("pack:2 group:2 [numa] pu:2", OneEach(8)), "(((0 1) (2 3)) ((4 5) (6 7)))");
  // A few ranks of one node ignore its caches, and more follow them.
  EXPECT_EQ(shape("[numa] l3:2 pu:4", OneEach(8)), "(0 1 2 3 4 5 6 7)");
  EXPECT_EQ(shape("[numa] l3:3 pu:3", OneEach(9)), "((0 1 2) (3 4 5) (6 7 8))");
  // A cache that spans nodes; processors with several nodes each; ranks that are not bound.
  EXPECT_EQ(shape("pack:1 l3:1 group:2 [numa] pu:2", OneEach(4)), "((0 1) (2 3))");
  EXPECT_EQ(shape("[numa] pack:2 [numa] [numa] pu:2", OneEach(4)), "((0 1) (2 3))");
  EXPECT_EQ(shape("pack:2 [numa] pu:2", {{0}, {1, 2}, {0, 1}, {0, 3}}), "((0 2) (1 3))");
  EXPECT_EQ(Tree(std::vector<Locality>(9)).Describe(), "((0 1 2 3) (4 5 6 7 8))");
}

// One collective on every rank. Each has `elements` for its input, and as many for its output.
struct Call {
  std::deque<Task> Tasks(SimulatedJob& job, uint64_t elements) {
    const uint64_t ranks = job.host.ranks();
    const uint64_t bytes = RoundUp(elements * core::kTypes[task.type].bytes, 64);
    memory.resize(2 * ranks * bytes + 64);
    std::byte* const start = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64;
    job.host.heap = mapped ? Bytes(memory) : Bytes();
    std::deque<Task> tasks;
    for (uint64_t rank = 0; rank < ranks; ++rank) {
      Task& own = tasks.emplace_back(task);
      own.fingerprint = &fingerprint;
      own.input = own.output = start + 2 * rank * bytes;
      if (!in_place) own.output = start + (2 * rank + 1) * bytes;
      if (task.input_counts != nullptr) own.count = task.input_counts[rank];
      const bool is_root = std::cmp_equal(rank, task.peer);
      if (task.kind == PLAIT_REDUCE && !is_root) own.output = nullptr;
      if (task.kind == PLAIT_BROADCAST && !is_root) own.input = nullptr;
    }
    return tasks;
  }

  plait_task task;
  bool mapped = false;
  bool in_place = false;
  plait_fingerprint fingerprint{};
  std::vector<std::byte> memory{};
};

// Every rank's data repeats with this period, so every size has the same sums in it.
constexpr uint64_t kPeriod = 61;
using Column = std::vector<conformance::Bits>;  // One element of each rank.

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
float SumOver(const Tree::Node& node, plait_type type, const Column& column) {
  std::optional<float> sum;
  for (const auto& [below, rank] : node.children) {
    const float next = below != nullptr
                           ? SumOver(*below, type, column)
                           : static_cast<float>(conformance::DecodeFloat(type, column[rank]));
    sum = sum ? *sum + next : next;
  }
  return sum.value_or(0);
}

void ExpectTheTreesBits(SimulatedJob& job, const Tree& tree, std::mt19937& random) {
  const auto pick = [&](auto... choices) {
    return std::array{choices...}[random() % sizeof...(choices)];
  };
  const int ranks = job.host.ranks();
  const plait_kind kind = pick(PLAIT_ALLREDUCE, PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_REDUCE_SCATTER,
                               PLAIT_REDUCE_SCATTERV);
  const plait_type type = pick(PLAIT_FLOAT32, PLAIT_BFLOAT16, PLAIT_FLOAT16);
  const bool scatters = kind == PLAIT_REDUCE_SCATTER || kind == PLAIT_REDUCE_SCATTERV;
  const uint64_t count = 1 + random() % pick(20, 600, 20000) / (scatters ? ranks : 1);
  std::vector<uint64_t> counts(ranks, count);
  if (kind == PLAIT_REDUCE_SCATTERV)
    std::ranges::generate(counts, [&] { return random() % (2 * count); });
  counts[0] = count;
  std::vector<uint64_t> offsets(ranks);
  if (scatters) std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), uint64_t{0});
  Call call{{.kind = kind,
             .count = count,
             .type = type,
             .reduction = pick(PLAIT_SUM, PLAIT_AVERAGE),
             .peer = static_cast<int>(random() % ranks),
             .input_counts = kind == PLAIT_REDUCE_SCATTERV ? counts.data() : nullptr,
             .input_offsets = kind == PLAIT_REDUCE_SCATTERV ? offsets.data() : nullptr,
             .scale = pick(1.0, 0.75)},
            pick(false, true),
            !scatters && pick(false, true)};
  job.host.threads = pick(1, 3);
  const uint64_t elements = offsets.back() + counts.back();
  std::deque<Task> tasks = call.Tasks(job, elements);

  const uint64_t size = core::kTypes[type].bytes;
  std::vector<Column> columns(kPeriod, Column(ranks));
  Column expected;
  for (Column& column : columns) {
    for (conformance::Bits& bits : column) {
      bits = conformance::EncodeFloat(type, std::normal_distribution<float>()(random));
    }
    const auto divisor = static_cast<float>(call.task.reduction == PLAIT_AVERAGE ? ranks : 1);
    expected.push_back(conformance::EncodeFloat(
        type, SumOver(tree.root(), type, column) / divisor * static_cast<float>(call.task.scale)));
  }
  for (int rank = 0; rank < ranks; ++rank) {
    auto* const input = static_cast<std::byte*>(const_cast<void*>(tasks[rank].input));
    for (uint64_t i = 0; i < elements; ++i)
      Copy(input + i * size, &columns[i % kPeriod][rank], size);
  }
  SCOPED_TRACE(testing::Message() << core::kKinds[kind].name << " of " << count << " "
                                  << core::kTypes[type].name << ", mapped " << call.mapped);
  ASSERT_TRUE(job.Run(tasks));
  for (int rank = 0; rank < ranks; ++rank) {
    ASSERT_EQ(tasks[rank].status, PLAIT_OK);
    for (uint64_t i = 0; tasks[rank].output != nullptr && i < counts[rank]; ++i) {
      conformance::Bits bits = 0;
      Copy(&bits, static_cast<std::byte*>(tasks[rank].output) + i * size, size);
      ASSERT_EQ(bits, expected[(offsets[rank] + i) % kPeriod]) << "rank " << rank << " at " << i;
    }
  }
}

std::vector<Locality> RandomLocalities(std::mt19937& random, uint32_t ranks) {
  const uint32_t cores = 1 + random() % 32;
  std::vector<Locality> localities(ranks);
  for (Locality& locality : localities) {
    const auto core = static_cast<int>(random() % cores);
    locality = {core / 16, core / 6, core / 2};
  }
  return localities;
}

TEST(ManyCores, BitsDependOnTheTreeAlone) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);  // NOLINT(bugprone-random-generator-seed)
    SimulatedJob job(RandomLocalities(random, seed == 0 ? kMaxRanks : 1 + random() % 40));
    job.host.options["inline_bytes"] = seed % 3 * 8192;
    job.host.options["lane_bytes"] = seed % 2 * 256;
    job.host.options["steer_lines"] = seed / 2 % 2;
    const Tree tree(job.host.localities);
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", tree " << tree.Describe());
    for (int call = 0; call < 12; ++call)
      ASSERT_NO_FATAL_FAILURE(ExpectTheTreesBits(job, tree, random));
  }
}

TEST(ManyCores, EveryRankNamesOneThatDiffers) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);  // NOLINT(bugprone-random-generator-seed)
    SimulatedJob job(RandomLocalities(random, 9 + random() % 32));
    const auto odd = static_cast<int>(random() % job.host.ranks());
    Call call{
        {.kind = PLAIT_ALLREDUCE, .count = seed % 2 == 0 ? 4U : 9000U, .type = PLAIT_FLOAT32}};
    std::deque<Task> tasks = call.Tasks(job, 9000);
    const plait_fingerprint other{{1}};
    tasks[odd].fingerprint = &other;
    tasks[odd].count = seed / 2 % 2 == 0 ? 4 : 9000;
    ASSERT_TRUE(job.Run(tasks));
    for (int rank = 0; rank < job.host.ranks(); ++rank) {
      ASSERT_EQ(tasks[rank].status, PLAIT_ERROR_MISMATCH) << "seed " << seed << ", rank " << rank;
      ASSERT_EQ(tasks[rank].blamed == odd, rank != odd) << "seed " << seed << ", rank " << rank;
    }
  }
}

struct Synthetic {
  int cores;
  const char* description;
};

class Lines : public testing::TestWithParam<Synthetic> {
 protected:
  // Of one call, once earlier ones have been round every cell and slot.
  static Traffic Count(bool cyclic, plait_kind kind, uint64_t bytes, bool mapped = false) {
    SimulatedJob job(Bound(GetParam().description, OneEach(GetParam().cores, cyclic)));

    job.StartCounting();
    const uint64_t blocks = kind == PLAIT_REDUCE_SCATTER ? GetParam().cores : 1;
    Call call{{.kind = kind, .count = bytes / 4 / blocks, .type = PLAIT_FLOAT32}, mapped};
    for (int calls = bytes < kPage ? 5 : 1; calls > 0; --calls) {
      job.TakeTraffic();
      std::deque<Task> tasks = call.Tasks(job, bytes / 4);
      EXPECT_TRUE(job.Run(tasks));
    }
    const Traffic traffic = job.TakeTraffic();
    if (!cyclic) {
      std::printf("| %d | %s of %lu B%s | %lu | %lu | %lu | %lu, %lu |\n", GetParam().cores,
                  core::kKinds[kind].name, bytes, mapped ? ", mapped" : "",
                  std::reduce(traffic.moved.begin(), traffic.moved.end()) / GetParam().cores,
                  std::ranges::max(traffic.moved), traffic.crossed, traffic.into_package[0],
                  traffic.into_package[1]);
    }
    return traffic;
  }
};

TEST_P(Lines, OfASmallCallGrowAsLogN) {
  const uint64_t levels = std::bit_width<unsigned>(GetParam().cores - 1);
  for (const bool cyclic : {false, true}) {
    for (const plait_kind kind : {PLAIT_BARRIER, PLAIT_BROADCAST, PLAIT_ALLREDUCE}) {
      const Traffic traffic = Count(cyclic, kind, kind == PLAIT_BARRIER ? 0 : 64);
      EXPECT_GT(std::ranges::min(traffic.moved), 0U);
      // A cell with a payload is two lines.
      EXPECT_LE(std::ranges::max(traffic.moved), (kind == PLAIT_ALLREDUCE ? 4 : 2) * levels + 4);
      EXPECT_LE(traffic.crossed, GetParam().cores / 2U);
    }
  }
}

TEST_P(Lines, OfALargeReductionCrossBetweenPackagesOnce) {
  constexpr uint64_t kBytes = 256 * kKiB;
  constexpr uint64_t kLines = kBytes / 64;
  // The rest is the counters.
  const auto expect_about = [](const Traffic& traffic, uint64_t lines) {
    for (const uint64_t crossed : traffic.into_package) {
      EXPECT_GE(crossed, lines);
      EXPECT_LE(crossed, lines * 11 / 10);
    }
  };
  expect_about(Count(false, PLAIT_ALLREDUCE, kBytes), kLines);
  expect_about(Count(true, PLAIT_ALLREDUCE, kBytes, /*mapped=*/true), kLines);
  expect_about(Count(false, PLAIT_REDUCE_SCATTER, kBytes), kLines / 2);
}

INSTANTIATE_TEST_SUITE_P(, Lines,
                         testing::Values(Synthetic{16, "pack:2 [numa] l3:1 pu:8"},
                                         Synthetic{64, "pack:2 [numa] l3:4 pu:8"},
                                         Synthetic{256, "pack:2 group:4 [numa] l3:4 pu:8"}),
                         [](const auto& each) { return std::to_string(each.param.cores); });

}  // namespace
}  // namespace plait::shm
