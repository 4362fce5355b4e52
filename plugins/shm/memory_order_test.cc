// shm's protocols under the C++ memory model (see test_memory_model.h).
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "core/operation/traits.h"
#include "plait/plugin.h"
#include "plugins/shm/layout.h"
#include "plugins/shm/test_host.h"
#include "plugins/shm/test_memory_model.h"

namespace plait::shm {
namespace {

constexpr uint64_t kBufferBytes = 1 * kMiB;

// What the ranks of one execution share.
struct Job {
  int ranks;
  uint32_t seed;
  bool on_a_tree = false;
  // Sleeping synchronizes ranks, which could hide a race, so half of the jobs only poll.
  bool sleeps = seed / 4 % 2 != 0;
  std::map<std::string, uint64_t> options{
      {"inline_bytes", 512}, {"lane_bytes", 128}, {"steer_lines", seed / 8 % 2}};
  bool overwrites_inputs = false;  // As soon as their tasks are complete.
  // A stand-in for each rank's input, which a peer may read as it is overwritten. Plain memory
  // would be a data race, as in any seqlock.
  std::array<Atomic<uint32_t>, model::kMaxModelRanks> input_is_overwritten{};
  std::array<uint64_t, model::kMaxModelRanks> overwritten_reads{};
  std::array<bool, model::kMaxModelRanks> succeeded{};
};

Job* job = nullptr;
// An input and an output for each rank, as from plait_alloc and as ordinary memory.
using Memory = std::array<std::array<std::array<uint8_t, kBufferBytes>, 2>, model::kMaxModelRanks>;
Memory heap_memory;
Memory plain_memory;

void ReadInputOf(int rank) {
  job->overwritten_reads[model::CurrentRank()] +=
      job->input_is_overwritten[rank].load(std::memory_order_relaxed);
}

void Sum(const void* const* inputs, uint32_t input_count, void* const* outputs,
         uint32_t output_count, uint64_t count, uint32_t /*divisor*/, double /*scale*/) {
  for (const void* input : std::span(inputs, input_count)) {
    const uint64_t rank =
        (reinterpret_cast<uintptr_t>(input) - reinterpret_cast<uintptr_t>(&heap_memory)) /
        sizeof(heap_memory[0]);
    if (rank < heap_memory.size()) ReadInputOf(static_cast<int>(rank));
  }
  for (uint64_t i = 0; i < count; ++i) {
    uint8_t sum = 0;
    for (const void* input : std::span(inputs, input_count)) {
      sum += static_cast<const uint8_t*>(input)[i];
    }
    for (void* output : std::span(outputs, output_count)) static_cast<uint8_t*>(output)[i] = sum;
  }
}

// One rank's transport, driven as the core drives it.
class Member : public TestRank {
 public:
  using TestRank::TestRank;

  void Wait(const Task& task) {
    while (task.status == PLAIT_PENDING) {
      if (Progress()) continue;
      if (!job->sleeps) {
        model::Yield();
      } else if (Arm()) {
        model::SleepUntilRung();
      }
    }
    if (task.status != PLAIT_OK) model::Fail("a task failed");
  }
  // Each time round, aborts with odds of one in `odds`.
  void WaitOrAbort(const Task& task, uint32_t odds) {
    while (task.status == PLAIT_PENDING) {
      if (model::RandomBelow(odds) == 0) Abort();
      if (!Progress()) model::Yield();
    }
  }
};

// Returns the job as it ended.
Job RunJob(Job own, const std::function<void(Member&)>& body) {
  // The trees are ((0 2) 1), ((0 2) (1 3)) and (((0 2) 4) (1 3)).
  std::vector<Locality> localities(own.ranks);
  for (int rank = 0; own.on_a_tree && rank < own.ranks; ++rank) {
    localities[rank] = {rank % 2, rank / 4};
  }
  TestHost host(localities);
  for (const auto& [name, value] : own.options) host.options[name] = value;
  host.heap = std::as_writable_bytes(std::span(heap_memory));
  host.threads = own.seed % 5 == 0 ? 2 : 1;
  host.reduce_kernel = [](plait_type /*type*/, plait_reduction /*reduction*/) { return &Sum; };
  host.on_cross_memory_read = ReadInputOf;
  host.on_complete = [] {
    if (!job->overwrites_inputs) return;
    job->input_is_overwritten[model::CurrentRank()].store(1, std::memory_order_relaxed);
  };
  job = &own;
  model::Run(own.ranks, own.seed, [&](int rank) {
    Member member(rank);
    body(member);
  });
  job = nullptr;
  return own;
}

struct Call {
  uint8_t InputAt(int rank, uint64_t index) const { return number * 7 + rank * 31 + index; }
  uint8_t OutputAt(int rank, uint64_t index) const {
    const core::KindTraits& traits = core::kKinds[kind];
    const uint64_t from = (traits.input != core::Shape::kOne ? rank * count : 0) + index % count;
    if (!traits.reduces) {
      return InputAt(traits.root == core::Root::kSends ? root : static_cast<int>(index / count),
                     from);
    }
    uint8_t sum = 0;
    for (int sender = 0; sender < job->ranks; ++sender) sum += InputAt(sender, from);
    return sum;
  }

  uint64_t number;
  plait_kind kind;
  uint64_t count;
  int root;
};

// Every call uses the same buffers, so a peer that touches them too late races with the next.
void RunCollective(Member& member, const Call& call, Memory& memory) {
  const int rank = member.rank();
  const core::KindTraits& traits = core::kKinds[call.kind];
  const auto buffer = [&](core::Shape shape, core::Root only_at_root, int which) {
    if (shape == core::Shape::kNone || (traits.root == only_at_root && rank != call.root)) {
      return std::span<uint8_t>();
    }
    return std::span(memory[rank][which].data(),
                     call.count * (shape == core::Shape::kOne ? 1 : job->ranks));
  };
  const std::span<uint8_t> input = buffer(traits.input, core::Root::kSends, 0);
  const std::span<uint8_t> output = buffer(traits.output, core::Root::kReceives, 1);
  for (uint64_t i = 0; i < input.size(); ++i) input[i] = call.InputAt(rank, i);
  const plait_fingerprint fingerprint{{call.number}};
  Task task({.kind = call.kind,
             .input = input.data(),
             .output = output.data(),
             .count = call.count,
             .peer = call.root,
             .fingerprint = &fingerprint});
  std::array<uint64_t, model::kMaxModelRanks> counts{};
  std::array<uint64_t, model::kMaxModelRanks> offsets{};
  counts.fill(call.count);
  std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), uint64_t{0});
  if (call.kind == PLAIT_ALLTOALLV) {
    task.input_counts = task.output_counts = counts.data();
    task.input_offsets = task.output_offsets = offsets.data();
  }
  member.Post(task);
  member.Wait(task);
  for (uint64_t i = 0; i < output.size(); ++i) {
    if (output[i] != call.OutputAt(rank, i)) model::Fail(std::string("a wrong ") + traits.name);
  }
}

// Random calls by every route. Runs of one kind and root let a rank go ahead again and again.
template <bool OnATree>
void MixCollectives(uint32_t seed) {
  constexpr auto kKinds = std::to_array<plait_kind>(
      {PLAIT_BARRIER, PLAIT_BROADCAST, PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_ALLGATHER, PLAIT_GATHER,
       PLAIT_SCATTER, PLAIT_REDUCE_SCATTER, PLAIT_ALLTOALL, PLAIT_ALLTOALLV});
  const auto ranks = static_cast<int>(OnATree ? 3 + seed % 3 : 2 + std::min(seed % 3, 1U));
  RunJob({ranks, seed, OnATree}, [&](Member& member) {
    std::minstd_rand random(seed + 1);  // The same on every rank.
    uint64_t number = 0;
    for (int run = 0; run < 8; ++run) {
      Call call{.kind = kKinds[random() % kKinds.size()],
                .count = std::array<uint64_t, 4>{3, 70, 600, 1700}[random() % 4],
                .root = static_cast<int>(random() % job->ranks)};
      // With the heap on all ranks a large call is mapped, and with it on some, staged.
      const int heap_ranks = std::array{0, 1, job->ranks}[random() % 3];
      for (uint32_t left = call.count > 512 ? 2 : 6; left > 0; --left) {
        call.number = ++number;
        RunCollective(member, call, member.rank() < heap_ranks ? heap_memory : plain_memory);
      }
    }
    // The root goes ahead, and compares this call as it closes.
    RunCollective(member, {++number, PLAIT_BROADCAST, 3, 0}, plain_memory);
  });
}

// Enough messages of one size to go round the records or the payload ring. They go one way at a
// time, since a reply would synchronize the ranks.
void SendMessages(uint32_t seed) {
  struct Burst {
    uint64_t count;
    uint64_t bytes;
  };
  constexpr auto kBursts =
      std::to_array<Burst>({{100, 8}, {70, 300}, {40, 16 * kKiB}, {2, 400 * kKiB}, {3, 20 * kKiB}});
  const Burst burst = kBursts[seed % kBursts.size()];
  Job own{2, seed};
  own.options["cma"] = static_cast<uint64_t>(seed % 3 == 1);
  RunJob(own, [&](Member& member) {
    auto& [input, output] = (seed % 3 == 2 ? heap_memory : plain_memory)[member.rank()];
    for (const int sender : {0, 1}) {
      const bool sends = member.rank() == sender;
      std::deque<Task> tasks;
      for (uint64_t i = 0; i < burst.count; ++i) {
        uint8_t* const data = &(sends ? input : output)[i * burst.bytes];
        std::memset(data, sends ? static_cast<int>(i + 1) : 0, burst.bytes);
        const int source = seed % 7 == 0 ? PLAIT_ANY_SOURCE : sender;
        member.Post(tasks.emplace_back(
            sends ? plait_task{.kind = PLAIT_SEND,
                               .input = data,
                               .count = burst.bytes,
                               .peer = 1 - sender}
                  : plait_task{
                        .kind = PLAIT_RECV, .output = data, .count = burst.bytes, .peer = source}));
      }
      for (uint64_t i = 0; i < burst.count; ++i) {
        member.Wait(tasks[i]);
        uint8_t* const data = &(sends ? input : output)[i * burst.bytes];
        if (data[0] != i + 1 || std::memcmp(data, data + 1, burst.bytes - 1) != 0) {
          model::Fail("a wrong message");
        }
        std::memset(data, 0, burst.bytes);
      }
    }
  });
}

// Each rank aborts at a random moment, and then reuses its input, which a peer may be reading.
void AbortWhileBeingRead(uint32_t seed) {
  Job own{2, seed};
  own.options["cma"] = 1;
  own.options["inline_bytes"] = 0;
  own.overwrites_inputs = true;
  RunJob(own, [&](Member& member) {
    const int rank = member.rank();
    const bool collective = seed / 4 % 2 == 0;
    auto& [input, output] = (collective ? heap_memory : plain_memory)[rank];
    const plait_fingerprint fingerprint{};
    const plait_kind p2p_kind = rank == 0 ? PLAIT_SEND : PLAIT_RECV;
    const Task task({.kind = collective ? PLAIT_ALLREDUCE : p2p_kind,
                     .input = input.data(),
                     .output = output.data(),
                     .count = collective ? 128 : 17 * kKiB,
                     .peer = 1 - rank,
                     .fingerprint = &fingerprint});
    member.Post(task);
    member.WaitOrAbort(task, rank == 0 ? 3 : 30);
    if (task.status == PLAIT_OK && job->overwritten_reads[rank] != 0) {
      model::Fail("a task succeeded on an input that was overwritten");
    }
  });
}

// A partial result from such an input must reach no other rank either.
void AbortOnATree(uint32_t seed) {
  Job own{3, seed, true};
  own.options["inline_bytes"] = 0;
  own.overwrites_inputs = true;
  const Job ended = RunJob(own, [&](Member& member) {
    auto& [input, output] = heap_memory[member.rank()];
    const plait_fingerprint fingerprint{};
    const Task task({.kind = PLAIT_ALLREDUCE,
                     .input = input.data(),
                     .output = output.data(),
                     .count = 192,
                     .fingerprint = &fingerprint});
    member.Post(task);
    member.WaitOrAbort(task, std::cmp_equal(member.rank(), seed % 3) ? 4 : 60);
    job->succeeded[member.rank()] = task.status == PLAIT_OK;
  });
  EXPECT_FALSE(std::ranges::max(ended.succeeded) && std::ranges::max(ended.overwritten_reads) != 0)
      << "with seed " << seed << ", a task succeeded on an input that was overwritten";
}

struct Scenario {
  const char* name;
  void (*run)(uint32_t seed);
  uint32_t seeds;
};

constexpr auto kScenarios = std::to_array<Scenario>({{"Collectives", MixCollectives<false>, 120},
                                                     {"Tree", MixCollectives<true>, 40},
                                                     {"AbortOnATree", AbortOnATree, 300},
                                                     {"PointToPoint", SendMessages, 120},
                                                     {"Abort", AbortWhileBeingRead, 1000}});

class MemoryOrder : public testing::TestWithParam<Scenario> {};

TEST_P(MemoryOrder, IsStrongEnough) {
  for (uint32_t seed = 0; seed < GetParam().seeds; ++seed) GetParam().run(seed);
}

INSTANTIATE_TEST_SUITE_P(, MemoryOrder, testing::ValuesIn(kScenarios),
                         [](const auto& each) { return each.param.name; });

// In a child, since a failure ends the process.
bool FailsWhenWeakened(const model::Site& site) {
  const pid_t child = fork();
  if (child == 0) {
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
    model::Weaken(site);
    for (uint32_t seed = 0; seed < std::ranges::max(kScenarios, {}, &Scenario::seeds).seeds;
         ++seed) {
      for (const Scenario& scenario : kScenarios) {
        if (seed < scenario.seeds) scenario.run(seed);
      }
    }
    std::_Exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status != 0;
}

// Shows that the scenarios are enough to notice the loss of any one ordering.
TEST(Scenarios, NeedEveryAcquireReleaseAndFence) {
  for (const Scenario& scenario : kScenarios) {
    for (uint32_t seed = 0; seed < 8; ++seed) scenario.run(seed);
  }
  int tried = 0;
  for (const model::Site& site : model::Sites()) {
#ifndef __SANITIZE_THREAD__
    if (!site.is_fence) continue;  // The others guard plain memory, which only TSan sees.
#endif
    EXPECT_TRUE(FailsWhenWeakened(site)) << site.file << ":" << site.line;
    ++tried;
  }
  EXPECT_GT(tried, 0);
  std::printf("weakened %d of %zu orderings in turn\n", tried, model::Sites().size());
}

}  // namespace

}  // namespace plait::shm

#ifdef __SANITIZE_THREAD__
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_options() {
  return "halt_on_error=1";
}
#endif
