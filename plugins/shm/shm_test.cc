// What shm promises beyond the conformance suite.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

#include "testing/conformance/exercise.h"
#include "testing/harness/ranks.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;
using conformance::Memory;
using conformance::Message;
using conformance::Works;

constexpr uint64_t kMiB = 1 << 20;

// A field of /proc/self/smaps, summed over the mappings whose name has `name` in it.
uint64_t MappedBytes(const std::string& name, const std::string& field = "Size:") {
  std::ifstream maps("/proc/self/smaps");
  uint64_t bytes = 0;
  bool wanted = false;
  for (std::string line; std::getline(maps, line);) {
    if (line.find('-') < line.find(' ')) wanted = line.find(name) != std::string::npos;
    if (wanted && line.starts_with(field)) bytes += 1024 * std::stoull(line.substr(field.size()));
  }
  return bytes;
}

int CountLines(const char* file, const std::string& name) {
  std::ifstream lines(file);
  int count = 0;
  for (std::string line; std::getline(lines, line);)
    count += line.find(name) != std::string::npos ? 1 : 0;
  return count;
}

void ForbidCrossMemoryAttach() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(Shm, StagingIsFixedAndAnonymous) {
  EXPECT_TRUE(RunRanks(3, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const uint64_t staging = MappedBytes("memfd:plait-shm");
    EXPECT_GT(staging, 0U);
    EXPECT_LE(staging, 8 * kMiB * world.size());
    EXPECT_TRUE(Works(world, {.count = 80 * kMiB, .type = PLAIT_UINT8, .in_place = true}));
    EXPECT_EQ(MappedBytes("memfd:plait-shm"), staging);
    EXPECT_EQ(MappedBytes("/dev/shm"), 0U);
  }));
}

TEST(Shm, SharedBuffersAreNotStagedAndAreFreedUnderTheirMappers) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    EXPECT_TRUE(Works(world, {.count = 4 * kMiB, .memory = Memory::kShared}));
    world.Barrier();
    // The kernel maps a few neighbors of each page that is touched.
    EXPECT_LT(MappedBytes("memfd:plait-shm", "Rss:"), 128 * 1024U);
    EXPECT_GT(MappedBytes("memfd:plait-heap"), 32 * kMiB) << "the peer's buffers stay mapped";
    EXPECT_EQ(MappedBytes("memfd:plait-heap", "Rss:"), 0U);
  }));
}

// At 64 ranks, a mapping for each of a large model's buckets would be more than Linux allows.
TEST(Shm, AFewMappingsHoldAllOfAPeersBuckets) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    constexpr int kBuckets = 1100;  // Of 25 MiB, for seven billion float32 parameters.
    constexpr uint64_t kUsed = 16384;
    std::vector<SharedArray<int8_t>> buckets;
    for (int i = 0; i < kBuckets; ++i) {
      int8_t* const data = buckets.emplace_back(Allocate<int8_t>(25 * kMiB)).get() + 24 * kMiB;
      data[i] = static_cast<int8_t>(config.rank + 1);
      world.Run(Allreduce(data, data, kUsed));
      ASSERT_EQ(data[i], 3);
    }
    EXPECT_LE(CountLines("/proc/self/maps", "memfd:plait-heap") - kBuckets, 8192 / 63);
  }));
}

TEST(Shm, MappingsOfFreedBuffersAreBoundedAcrossGroups) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const std::array groups{world.Subgroup({0, 1}), world.Subgroup({0, 1}), world.Subgroup({0, 1})};
    constexpr uint64_t kBytes = 16384;
    for (int round = 0; round < 9000; ++round) {
      const SharedArray<int8_t> data = Allocate<int8_t>(kBytes);
      groups[round % 3].Run(Allreduce(data.get(), data.get(), kBytes));
    }
    EXPECT_LE(CountLines("/proc/self/maps", "memfd:plait-heap"), 10);
  }));
}

TEST(Shm, UnmatchedMessagesWaitAtTheSender) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    std::vector<char> data(8192);
    std::vector<Request> sends;
    for (int i = 0; config.rank == 0 && i < 2000; ++i)
      sends.push_back(world.Post(Send(data.data(), data.size(), 1)));
    // To get at this one, the receiver has to read past all the others.
    char last = 0;
    world.Run(config.rank == 0 ? Send(&last, 1, 1, 1) : Recv(&last, 1, 0, 1));
    const auto finished =
        std::ranges::count_if(sends, [](Request& send) { return send.Test().has_value(); });
    EXPECT_LT(finished * data.size(), kMiB);
    world.Barrier();
    for (int i = 0; config.rank == 1 && i < 2000; ++i) world.Run(Recv(data.data(), data.size(), 0));
    for (Request& send : sends) send.Wait();
  }));
}

TEST(Shm, MessagesAreWholeAtEveryLengthAroundARecord) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    for (uint64_t bytes = 0; bytes <= 200; ++bytes) {
      const Message message =
          config.rank == 0 ? Message::To(0, 1, bytes, bytes) : Message::From(1, 0, bytes, bytes);
      world.Run(message.op());
      if (config.rank == 1) ASSERT_TRUE(message.Verify(bytes));
    }
  }));
}

TEST(Shm, StreamsWhereCrossMemoryAttachIsForbidden) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    config.options = "cma=on";
    if (config.rank == 1) ForbidCrossMemoryAttach();
    const Group world = Group::Create(config);
    const Message out = Message::To(config.rank, 1 - config.rank, 9 * kMiB);
    const Message in = Message::From(config.rank, 1 - config.rank, 9 * kMiB);
    for (Request& request : world.PostBatch(std::array{out.op(), in.op()})) request.Wait();
    EXPECT_TRUE(in.Verify());
  }));
}

// The conformance suite sees only this processor's default.
TEST(Shm, IsRightInEachWayOfCopying) {
  for (const int size : {2, 3}) {
    EXPECT_TRUE(RunRanks(size, [](const GroupConfig& config) {
      const Group world = Group::Create(config);
      // With short chunks, the largest output here is written with non-temporal stores.
      for (const char* options :
           {"steer_lines=on", "steer_lines=on,lane_bytes=2K", "steer_lines=off,prefetch_lines=on",
            "steer_lines=off,prefetch_lines=off"}) {
        const Group group = world.Split(0, 0, {.options = options});
        for (const uint64_t count : {63, 64, 1001, 2113, 300007}) {
          for (const plait_kind kind : conformance::kCollectives) {
            EXPECT_TRUE(
                Works(group, {.kind = kind, .count = count, .type = PLAIT_UINT8, .root = 1}));
          }
          const int next = (config.rank + 1) % group.size();
          const int previous = (config.rank + group.size() - 1) % group.size();
          const Message out = Message::To(config.rank, next, count);
          const Message in = Message::From(config.rank, previous, count);
          for (Request& request : group.PostBatch(std::array{out.op(), in.op()})) request.Wait();
          EXPECT_TRUE(in.Verify()) << options << ", " << count;
        }
      }
    }));
  }
}

// The ranks are dealt to the first two processors in turn.
class BoundShm : public ::testing::Test {
 protected:
  void SetUp() override {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof(allowed), &allowed);
    if (!CPU_ISSET(0, &allowed) || !CPU_ISSET(1, &allowed)) {
      GTEST_SKIP() << "needs processors 0 and 1";
    }
  }

  static Group BindAndCreate(const GroupConfig& config) {
    cpu_set_t own{};
    CPU_SET(config.rank % 2, &own);
    sched_setaffinity(0, sizeof(own), &own);
    return Group::Create(config);
  }
};

TEST_F(BoundShm, PrefersEachRanksOwnNode) {
  if (syscall(SYS_get_mempolicy, nullptr, nullptr, 0, nullptr, 0) != 0) {
    GTEST_SKIP() << "this kernel or container has no NUMA policies";
  }
  EXPECT_TRUE(RunRanks(4, [](const GroupConfig& config) {
    const Group world = BindAndCreate(config);
    EXPECT_GT(CountLines("/proc/self/numa_maps", " prefer"), 0);
  }));
}

TEST_F(BoundShm, FollowsTheMachine) {
  EXPECT_TRUE(RunRanks(4, [](const GroupConfig& config) {
    setenv("HWLOC_SYNTHETIC", "pack:2 [numa] pu:1", 1);
    const Group world = BindAndCreate(config);
    const Group unaware = world.Split(0, 0, {.options = "topology=off"});
    for (const uint64_t count : {1, 100000}) {
      const auto sum = [&](const Group& group) {
        std::vector<float> data(count, std::array{1e8F, 1.0F, -1e8F, 1.0F}[config.rank]);
        group.Run(Allreduce(data.data(), data.data(), count));
        return data.back();
      };
      EXPECT_EQ(sum(world), 2) << "(0 + 2) + (1 + 3)";
      EXPECT_EQ(sum(unaware), 1) << "in the ranks' order";
    }
    for (const plait_kind kind : conformance::kCollectives) {
      for (const Memory memory : {Memory::kPlain, Memory::kShared}) {
        EXPECT_TRUE(Works(world, {.kind = kind, .count = 70001, .root = 1, .memory = memory}));
      }
    }
  }));
}

// Rank 1 may have fewer threads than the others.
TEST(Shm, IsRightWithSeveralThreads) {
  for (const int size : {2, 9}) {
    EXPECT_TRUE(RunRanks(size, [](GroupConfig config) {
      config.options = config.rank == 1 ? "threads=3,lane_bytes=1K" : "threads=4,lane_bytes=1K";
      const Group world = Group::Create(config);
      for (const plait_kind kind : conformance::kCollectives) {
        if (world.size() > 2 && kind != PLAIT_ALLREDUCE && kind != PLAIT_REDUCE_SCATTERV) continue;
        for (const Memory memory : {Memory::kPlain, Memory::kShared}) {
          for (const uint64_t count : {30011, 2111}) {
            EXPECT_TRUE(Works(world, {.kind = kind,
                                      .count = count,
                                      .type = PLAIT_FLOAT32,
                                      .root = 1,
                                      .memory = memory}));
          }
        }
      }
      static uint32_t most = 0;
      static constexpr plait_thread_pool kInTurn{
          .struct_size = sizeof(plait_thread_pool),
          .size = [](void* /*context*/) { return 100U; },
          .run =
              [](void* /*context*/, uint32_t count, void (*work)(void*, uint32_t), void* argument) {
                most = std::max(most, count);
                while (count-- > 0) work(argument, count);
              }};
      static constexpr plait_thread_pool kEmpty{sizeof(plait_thread_pool)};
      EXPECT_EQ(plait_set_thread_pool(&kEmpty), PLAIT_ERROR_INVALID);
      Check(plait_set_thread_pool(&kInTurn));
      EXPECT_TRUE(Works(world, {.count = 30011}));
      EXPECT_EQ(most, 3U);
    }));
  }
}

TEST(Shm, IsRightWithSixtyFourRanks) {
  EXPECT_TRUE(RunRanks(64, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    for (const plait_kind kind : conformance::kCollectives) {
      for (const uint64_t count : {3, 150}) {
        EXPECT_TRUE(Works(world, {.kind = kind, .count = count, .type = PLAIT_INT32, .root = 37}));
      }
    }
    const uint64_t large = kSanitized ? kMiB / 32 : 3 * kMiB / 8;
    for (const Memory memory : {Memory::kPlain, Memory::kShared}) {
      EXPECT_TRUE(
          Works(world, {.count = large, .type = PLAIT_INT32, .in_place = true, .memory = memory}));
    }
  }));
}

}  // namespace
}  // namespace plait::testing
