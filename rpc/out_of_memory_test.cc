// Fails each allocation in turn, the core's included.
#include <cstdlib>
#include <new>

#include "rpc/transport.h"
#include "testing/harness/ranks.h"
#include "testing/rpc/test_worker.h"

namespace {

// How many of this thread's allocations succeed before one fails. Negative if none is to.
thread_local int64_t allocations_left = -1;
thread_local bool keeps_failing = false;

}  // namespace

void* operator new(size_t bytes) {
  if (allocations_left == 0 && keeps_failing) throw std::bad_alloc();
  void* const memory = allocations_left-- != 0 ? std::malloc(bytes) : nullptr;
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace plait::rpc::detail {
namespace {

using namespace plait::testing;

// Whether `body` came to the allocation that fails.
bool FailsAllocation(int64_t number, const std::function<void()>& body) {
  allocations_left = number;
  body();
  return std::exchange(allocations_left, -1) < (keeps_failing ? 1 : 0);
}

// A wait that nothing interrupts takes seconds.
bool WaitEndsAtOnce(Transport& transport) {
  constexpr std::chrono::milliseconds kTimeout(3000);
  const auto end = std::chrono::steady_clock::now() + kTimeout;
  return transport.Wait(kTimeout.count()) && std::chrono::steady_clock::now() < end;
}

TEST(OutOfMemory, LosesNoWakeUp) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    for (const bool for_a_while : {false, true}) {
      keeps_failing = for_a_while;
      int64_t number = 0;
      for (bool failed = true; failed; ++number) {
        Transport transport(world.Split(0, 0), [] {});
        ASSERT_TRUE(transport.Wait(0));
        failed = FailsAllocation(number, [&] { transport.Interrupt(); });
        if (!for_a_while) ASSERT_TRUE(WaitEndsAtOnce(transport)) << number;
        transport.Interrupt();
        ASSERT_TRUE(WaitEndsAtOnce(transport)) << number;
      }
      EXPECT_GT(number, 1) << "nothing was allocated";
    }
  }));
}

TEST(OutOfMemory, FailsOnlyTheCallThatCouldNotBeSent) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    TestWorker worker(Group::Create(config));
    const Message message{"text", {{std::make_shared<std::array<char, 8192>>(), 8192}}};
    int64_t number = 0;
    for (bool failed = config.rank == 0; failed; ++number) {
      std::optional<Future> first;
      failed = FailsAllocation(number, [&] {
        try {
          first = worker->Call(1, "echo", message);
        } catch (const std::bad_alloc&) {
          first.reset();
        }
      });
      try {
        if (first) EXPECT_EQ(first->Wait().bytes, "text");
      } catch (const Error& error) {
        EXPECT_EQ(error.status(), PLAIT_ERROR_LIMIT) << number << ": " << error.what();
      }
      ASSERT_NO_THROW(worker->Call(1, "echo", message).Wait()) << number;
    }
    EXPECT_TRUE(config.rank == 1 || number > 5);
    EXPECT_TRUE(ComesToHoldNothing(worker));
    worker->Shutdown(std::chrono::seconds(20));
  }));
}

}  // namespace
}  // namespace plait::rpc::detail
