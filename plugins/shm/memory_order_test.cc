// shm's protocols under the C++ memory model (see test_memory_model.h). The test plays the core and
// the operating system, and the ranks share one mapping of the segment.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <span>
#include <vector>

#include <gtest/gtest.h>

#include "core/operation/traits.h"
#include "plait/plugin.h"
#include "plugins/shm/peer_memory.h"
#include "plugins/shm/test_memory_model.h"

namespace plait::shm {
namespace {

constexpr uint64_t kBufferBytes = 1 * kMiB;

// What the ranks of one execution share.
struct Job {
  int ranks;
  uint32_t seed;
  // Sleeping synchronizes ranks, which could hide a race, so half of the jobs only poll.
  bool sleeps = seed / 4 % 2 != 0;
  std::map<std::string, uint64_t> options{
      {"inline_bytes", 512}, {"lane_bytes", 128}, {"steer_lines", seed / 8 % 2},
      {"prefetch_lines", 0}, {"cma", 0},          {"cma_bytes", 1}};
  std::shared_ptr<std::byte> segment{};
  bool overwrites_inputs = false;  // As soon as their tasks are complete.
  // A stand-in for each rank's input, which a peer may read as it is overwritten. Plain memory
  // would be a data race, as in any seqlock.
  std::array<Atomic<uint32_t>, model::kMaxModelRanks> input_is_overwritten{};
  std::array<uint64_t, model::kMaxModelRanks> overwritten_reads{};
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
  for (uint32_t rank = 0; rank < input_count; ++rank) ReadInputOf(static_cast<int>(rank));
  for (uint64_t i = 0; i < count; ++i) {
    uint8_t sum = 0;
    for (const void* input : std::span(inputs, input_count)) {
      sum += static_cast<const uint8_t*>(input)[i];
    }
    for (void* output : std::span(outputs, output_count)) static_cast<uint8_t*>(output)[i] = sum;
  }
}

struct Task : plait_task {
  explicit Task(const plait_task& task) : plait_task(task) {
    type = PLAIT_UINT8;
    element_bytes = 1;
    scale = 1;
    scratch = space.data();
  }

  alignas(16) std::array<char, PLAIT_TASK_SCRATCH_BYTES> space;
  mutable plait_status status = PLAIT_PENDING;
};

constexpr plait_shared_heap kNoHeap{};
constexpr plait_host kHost{
    .log = [](plait_log_level /*level*/, const char* message) { model::Fail(message); },
    .fail = [](plait_status /*status*/, const char* why) -> plait_status { model::Fail(why); },
    .complete =
        [](const plait_task* task, const plait_outcome* outcome) {
          static_cast<const Task*>(task)->status = outcome != nullptr ? outcome->status : PLAIT_OK;
          if (!job->overwrites_inputs) return;
          job->input_is_overwritten[model::CurrentRank()].store(1, std::memory_order_relaxed);
        },
    .reduce_kernel = [](plait_type /*type*/, plait_reduction /*reduction*/) { return &Sum; },
    .extension = [](const char* /*name*/) -> const void* { return &kNoHeap; },
};
const plait_plugin* table = nullptr;

// One rank's transport, driven as the core drives it.
class Member {
 public:
  explicit Member(int rank) : rank_(rank) {
    const plait_setup setup{
        .rank = rank,
        .size = job->ranks,
        .option_text = [](const plait_setup* /*setup*/, const char* /*name*/) { return "on"; },
        .option_number = [](const plait_setup* /*setup*/,
                            const char* name) { return job->options.at(name); }};
    table->open(&setup, &transport_);
  }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() { table->close(transport_); }

  int rank() const { return rank_; }
  void Post(const plait_task& task) {
    const plait_task* const one = &task;
    table->post(transport_, &one, 1);
  }
  void Wait(const Task& task) {
    while (task.status == PLAIT_PENDING) {
      if (table->progress(transport_) != 0) continue;
      if (!job->sleeps) {
        model::Yield();
      } else if (table->arm(transport_) >= 0) {
        model::SleepUntilRung();
      }
    }
    if (task.status != PLAIT_OK) model::Fail("a task failed");
  }
  // Each time round, aborts with odds of one in `odds`.
  void WaitOrAbort(const Task& task, uint32_t odds) {
    while (task.status == PLAIT_PENDING) {
      if (model::RandomBelow(odds) == 0) table->abort(transport_);
      if (table->progress(transport_) == 0) model::Yield();
    }
  }

 private:
  int rank_;
  plait_transport* transport_ = nullptr;
};

void RunJob(Job own, const std::function<void(Member&)>& body) {
  const uint64_t bytes = Layout(own.ranks).segment_bytes;
  void* const start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  own.segment = {std::shared_ptr<void>(), static_cast<std::byte*>(start)};
  table = plait_plugin_entry(&kHost);
  job = &own;
  model::Run(own.ranks, own.seed, [&](int rank) {
    Member member(rank);
    body(member);
  });
  job = nullptr;
  munmap(start, bytes);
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
  const std::array<uint64_t, 3> counts{call.count, call.count, call.count};
  const std::array<uint64_t, 3> offsets{0, call.count, 2 * call.count};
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
void MixCollectives(uint32_t seed) {
  constexpr auto kKinds = std::to_array<plait_kind>(
      {PLAIT_BARRIER, PLAIT_BROADCAST, PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_ALLGATHER, PLAIT_GATHER,
       PLAIT_SCATTER, PLAIT_REDUCE_SCATTER, PLAIT_ALLTOALL, PLAIT_ALLTOALLV});
  RunJob({2 + static_cast<int>(seed % 3 != 0), seed}, [&](Member& member) {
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

struct Scenario {
  const char* name;
  void (*run)(uint32_t seed);
  uint32_t seeds;
};

constexpr auto kScenarios = std::to_array<Scenario>({{"Collectives", MixCollectives, 200},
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

// In place of attach.cc and peer_memory.cc.

Attachment Attach(const plait_setup& setup, uint64_t /*segment_bytes*/, uint64_t& /*token*/) {
  Attachment attachment{.contacts = std::vector<Contact>(setup.size), .segment = job->segment};
  // A descriptor, so that `arm` can say that the rank may sleep.
  attachment.doorbell.socket = File(open("/dev/null", O_RDONLY | O_CLOEXEC));
  return attachment;
}

void Doorbell::Ring(int rank) const { model::Ring(rank); }
void Doorbell::Clear() const { model::ClearRings(); }

Location Locate(const void* buffer, uint64_t /*bytes*/) {
  const uint64_t start =
      reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(&heap_memory);
  return start < sizeof(Memory) ? Location{0, sizeof(Memory), start} : Location{};
}

MappedBuffer PeerMemory::Map(int /*rank*/, const Location& location) const {
  if (location.allocation_bytes == 0) return nullptr;
  return {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(&heap_memory) + location.start};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): as the header declares it.
PeerMemory::PeerMemory(std::vector<Contact> contacts, std::vector<File> /*heaps*/, bool use_cma)
    : contacts_(std::move(contacts)),
      access_(contacts_.size(), use_cma ? Access::kAllowed : Access::kDenied) {}

bool PeerMemory::CanRead(int rank) { return access_[rank] == Access::kAllowed; }

bool PeerMemory::Read(int rank, uint64_t address, void* to, uint64_t bytes) const {
  ReadInputOf(rank);
  std::memcpy(to, std::bit_cast<const void*>(address), bytes);
  return true;
}

}  // namespace plait::shm

#ifdef __SANITIZE_THREAD__
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_options() {
  return "halt_on_error=1";
}
#endif
