// Running out of descriptors, threads or mappings is an error that names the limit.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <cstring>

#include "testing/harness/engines.h"

namespace plait::testing {
namespace {

// From now on, the system call fails in this thread. If `third` is set, only with that argument.
void Refuse(uint32_t call, int error, std::optional<uint32_t> third = std::nullopt) {
  constexpr uint32_t kThird = offsetof(seccomp_data, args) + 2 * sizeof(uint64_t);
  std::array<sock_filter, 6> program{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, kThird),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, third.value_or(0), 0,
               static_cast<uint8_t>(third ? 1 : 0)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter{program.size(), program.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

// Takes all of this process's descriptors but `spare`, while it lives.
class Scarcity {
 public:
  explicit Scarcity(size_t spare) {
    const rlimit few{256, 256};
    setrlimit(RLIMIT_NOFILE, &few);
    for (int fd = dup(2); fd >= 0; fd = dup(2)) taken_.push_back(fd);
    Release(spare);
  }
  Scarcity(const Scarcity&) = delete;
  Scarcity& operator=(const Scarcity&) = delete;
  ~Scarcity() { Release(taken_.size()); }

 private:
  void Release(size_t count) {
    for (; count > 0; --count, taken_.pop_back()) close(taken_.back());
  }

  std::vector<int> taken_;
};

TEST(Descriptors, EachThatAGroupLacksIsNamedOnEveryRank) {
  if (kSanitized) GTEST_SKIP() << "UBSan needs descriptors of its own";
  EXPECT_TRUE(RunRanks(3, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    for (const char* backend : {"shm", "example", "auto"}) {
      world.Subgroup({0, 1, 2}, {.backend = backend}).Barrier();  // Loads the plugin.
      for (const int poor : {0, 2}) {
        int failed = 1;
        size_t spare = 0;
        for (; failed != 0 && spare < 50; ++spare) {
          std::optional<Scarcity> scarcity;
          if (config.rank == poor) scarcity.emplace(spare);
          try {
            world.Subgroup({0, 1, 2}, {.backend = backend}).Barrier();
            failed = 0;
          } catch (const Error& error) {
            EXPECT_EQ(error.status(), PLAIT_ERROR_LIMIT) << error.what();
            EXPECT_TRUE(Mentions(error.what(), {"ulimit -n"})) << backend << ", spare " << spare;
          }
          scarcity.reset();
          world.Run(Allreduce(&failed, &failed, 1));
        }
        EXPECT_GT(spare, 1);
        EXPECT_EQ(failed, 0);
      }
    }
  }));
}

TEST(Descriptors, AWaitNeedsNone) {
  if (kSanitized) GTEST_SKIP() << "UBSan needs descriptors of its own";
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const Scarcity scarcity(0);
    int value = 0;
    if (config.rank == 0) {
      EXPECT_TRUE(
          FailsWith([&] { world.Run(Recv(&value, 1, 1).Timeout(std::chrono::milliseconds(20))); },
                    PLAIT_ERROR_TIMEOUT));
    }
    world.Barrier();
  }));
}

TEST(Threads, APostThatWouldNeverAdvanceIsRefused) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    for (const uint32_t call : {SYS_clone, SYS_clone3}) Refuse(call, EAGAIN);
    EXPECT_TRUE(FailsWith([&] { (void)world.Post(Recv<int>(nullptr, 0, 0)); }, PLAIT_ERROR_LIMIT,
                          {"thread", "ulimit -u"}));
    world.Barrier();
    _exit(::testing::Test::HasFailure() ? 1 : 0);  // A leak checker needs a thread.
  }));
}

TEST(Mappings, TheirLackFailsACollectiveButNoTransfer) {
  if (kSanitized) GTEST_SKIP() << "the sanitizers' own mappings would fail too";
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const conformance::Exercise exercise(
        world, {.count = 1 << 18, .memory = conformance::Memory::kShared});
    const auto message = config.rank == 0 ? conformance::Message::To(0, 1, 1 << 20, 0, true)
                                          : conformance::Message::From(1, 0, 1 << 20);
    world.Barrier();
    if (config.rank == 1) {
      Refuse(SYS_mmap, ENOMEM, PROT_READ | PROT_WRITE);
      EXPECT_TRUE(FailsWith([] { Allocate<int>(1); }, PLAIT_ERROR_LIMIT, {"vm.max_map_count"}));
    }
    EXPECT_TRUE(
        FailsWith([&] { world.Run(exercise.op()); }, PLAIT_ERROR_LIMIT, {"vm.max_map_count"}));
    world.Run(message.op());
    EXPECT_TRUE(message.Verify());
  }));
}

// What the process's heap file holds, in bytes.
int64_t HeapBytes() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    struct stat status{};
    if (read_symlink(entry, closed).string().starts_with("/memfd:plait-heap") &&
        stat(entry.path().c_str(), &status) == 0) {
      return status.st_blocks * 512;
    }
  }
  return 0;
}

TEST(Memory, IsReturnedWhereNoHoleCanBePunched) {
  for (const bool can_remove : {true, false}) {
    EXPECT_TRUE(RunRanks(2, [&](const GroupConfig& config) {
      Refuse(SYS_fallocate, EOPNOTSUPP);
      if (!can_remove) Refuse(SYS_madvise, ENOSYS, MADV_REMOVE);
      const SharedArray<char> first = Allocate<char>(1);
      const Group world = Group::Create(config);
      {
        const conformance::Exercise exercise(
            world, {.count = 1 << 20, .memory = conformance::Memory::kShared});
        world.Run(exercise.op());
        EXPECT_TRUE(exercise.Verify());
        EXPECT_EQ(HeapBytes() > 1 << 20, can_remove);
      }
      EXPECT_EQ(HeapBytes(), 0);
    }));
  }
}

}  // namespace
}  // namespace plait::testing
