// Long use leaves memory, descriptors, threads and the store as they were.
#include <cstdlib>
#include <filesystem>
#include <new>

#include "testing/harness/ranks.h"
#include "testing/soak/usage.h"

namespace {

thread_local uint64_t allocations = 0;

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace plait::testing {
namespace {

class Soak : public ::testing::TestWithParam<std::string> {
 protected:
  void OnRanks(int size, const std::function<void(const GroupConfig&)>& body) const {
    EXPECT_TRUE(RunRanks(size, [&](GroupConfig config) {
      config.backend = GetParam();
      config.rendezvous = "file://" + store_file;
      body(config);
    }));
  }

  const std::string store_file = FreshPath();
};

TEST_P(Soak, ThousandCreationsAndDestructions) {
  OnRanks(3, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const auto cycle = [&](int times) {
      for (int i = 0; i < times; ++i) {
        Group::Create(config).Post(Op(PLAIT_BARRIER)).Wait();
        world.Subgroup({2, 0, 1}).Post(Op(PLAIT_BARRIER)).Wait();
      }
    };
    // Long enough to fill the mesh's memory of groups that have ended.
    cycle(300);
    const Usage before = Usage::Now();
    cycle(1000);
    before.ExpectNoGrowth();
  });
  EXPECT_EQ(std::filesystem::file_size(store_file), 22U) << "an empty store is its header";
}

TEST_P(Soak, MillionOperations) {
  OnRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const auto operate = [&](int count) {
      for (int i = 0; i < count; i += 4) {
        int sum = i;
        int echo = 0;
        world.Run(Allreduce(&sum, &sum, 1));
        Request barrier = world.Post(Op(PLAIT_BARRIER));
        Request send = world.Post(Send(&sum, 1, 1 - config.rank, i));
        world.Run(Recv(&echo, 1, 1 - config.rank, i));
        barrier.Wait();
        send.Wait();
        ASSERT_EQ(echo, 2 * i);
      }
    };
    operate(10000);
    const Usage before = Usage::Now();
    operate(1000000);
    before.ExpectNoGrowth();
  });
}

TEST_P(Soak, SmallBlockingCallsAllocateNothing) {
  OnRanks(2, [](GroupConfig config) {
    config.options = "spin_us=60000000";  // Going to sleep is allowed to allocate.
    const Group world = Group::Create(config);
    std::array<float, 16> data{};
    const auto allocations_in_calls = [&] {
      const uint64_t before = allocations;
      for (int i = 0; i < 100; ++i) {
        world.Run(Allreduce(data.data(), data.data(), data.size()));
        world.Run(Broadcast(data.data(), data.size(), 1));
        world.Run(config.rank == 0 ? Send(data.data(), 1, 1) : Recv(data.data(), 1, 0));
      }
      return allocations - before;
    };
    EXPECT_GT(allocations, 0U) << "the count must see the library's allocations";
    allocations_in_calls();
    EXPECT_EQ(allocations_in_calls(), 0U);
    world.Barrier();  // Hearing that a rank has left does allocate.
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, Soak, ::testing::Values("shm", "example"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace plait::testing
