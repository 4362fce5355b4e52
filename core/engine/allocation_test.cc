// Each allocation of a call fails in turn. The call either works or reports the lack of memory, and
// leaves no request behind.
#include <dlfcn.h>

#include <cstdlib>
#include <new>

#include "testing/harness/engines.h"

namespace {

// Of this thread: how many more allocations succeed, or -1 for all.
thread_local int allowance = -1;
thread_local bool stays_out = false;  // The later ones fail too.
thread_local bool refused = false;

// The simulated device stands for hardware, whose memory is not under test.
bool IsSimulator(const void* caller) {
  Dl_info info{};
  return dladdr(caller, &info) != 0 && std::string_view(info.dli_fname).ends_with("imaginary.so");
}

void* Allocate(size_t bytes, size_t alignment, const void* caller) {
  const bool counts = allowance >= 0 && !IsSimulator(caller);
  if (counts && allowance == 0) {
    if (!stays_out) allowance = -1;
    refused = true;
    throw std::bad_alloc();
  }
  if (counts) --allowance;
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(alignment, sizeof(max_align_t)), bytes) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}

}  // namespace

#pragma GCC diagnostic ignored "-Wmismatched-new-delete"
[[gnu::noinline]] void* operator new(size_t bytes) {
  return Allocate(bytes, 1, __builtin_return_address(0));
}
void* operator new(size_t bytes, std::align_val_t alignment) {
  return Allocate(bytes, static_cast<size_t>(alignment), __builtin_return_address(0));
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}

namespace plait::testing {
namespace {

using conformance::Exercise;
using conformance::Message;

constexpr int kMostOps = 4;

// Blocks if there is one operation and `blocking` is set. Returns the first failure.
plait_status Call(const Group& group, std::span<const Op> ops, bool blocking) {
  if (blocking && ops.size() == 1) return plait_group_run(group.get(), ops.data(), nullptr);
  std::array<const plait_op*, kMostOps> pointers{};
  std::array<plait_request*, kMostOps> requests{};
  std::ranges::transform(ops, pointers.begin(), [](const Op& op) { return &op; });
  plait_status status =
      plait_group_post_batch(group.get(), pointers.data(), ops.size(), requests.data());
  // A call that is refused gives no request, and one that is accepted ends every one.
  if (status != PLAIT_OK) return requests[0] == nullptr ? status : PLAIT_ERROR_INVALID;
  // The two halves of an exchange need each other, so after a failure only an abort ends the rest.
  for (size_t left = ops.size(); left > 0;) {
    for (plait_request*& request : requests) {
      const plait_status own =
          request != nullptr ? plait_request_wait_for(request, 1, nullptr) : PLAIT_PENDING;
      if (own == PLAIT_PENDING) continue;
      plait_request_destroy(std::exchange(request, nullptr));
      --left;
      if (own == PLAIT_OK || status != PLAIT_OK) continue;
      status = own;
      allowance = -1;
      plait_group_abort(group.get(), "the test is over");
    }
  }
  return status;
}

// Gives the operations to `call`, which says whether they succeeded, and then checks their results.
using Caller = std::function<bool(std::span<const Op>)>;
using Scenario = std::function<void(const Group&, const Caller& call)>;

// Rank 0 runs short, in a fresh group each time.
void FailEachAllocation(const Group& world, const Group& control, const Scenario& scenario,
                        bool blocking, bool lasting) {
  for (int allowed = 0, more = 1; more != 0; ++allowed) {
    SCOPED_TRACE(::testing::Message() << "allocation " << allowed << ", blocking: " << blocking
                                      << ", lasting: " << lasting);
    refused = false;
    {
      const Group group = world.Split(0, 0);
      scenario(group, [&](std::span<const Op> ops) {
        stays_out = lasting;
        allowance = world.rank() == 0 ? allowed : -1;
        const plait_status status = Call(group, ops, blocking);
        allowance = -1;
        if (status == PLAIT_OK) return true;
        if (world.rank() == 0) {
          EXPECT_TRUE(refused);
          EXPECT_EQ(status, PLAIT_ERROR_LIMIT) << plait_error_message();
        }
        // This visits every pending request, as does destroying the group.
        plait_group_abort(group.get(), "the test is over");
        return false;
      });
    }
    more = refused ? 1 : 0;
    control.Run(Broadcast(&more, 1, 0));
    ASSERT_LT(allowed, 1000);
  }
}

void FailEachAllocation(const char* backend, const std::vector<Scenario>& scenarios,
                        bool on_device = false) {
  EXPECT_TRUE(RunRanks(2, [&](GroupConfig config) {
    config.backend = backend;
    const Group world = Group::Create(config);
    const Group control = world.Split(0, 0, {.backend = "shm"});
    if (on_device) {
      const plait_memory_provider* const provider = MemoryProviderOf("imaginary");
      conformance::accelerator = new tools::Accelerator(provider, world.Device(provider));
    }
    for (size_t i = 0; i < scenarios.size(); ++i) {
      SCOPED_TRACE(::testing::Message() << "scenario " << i);
      FailEachAllocation(world, control, scenarios[i], true, false);
      FailEachAllocation(world, control, scenarios[i], false, false);
      FailEachAllocation(world, control, scenarios[i], i % 2 == 0, true);
    }
  }));
}

Scenario Collective(const conformance::Spec& spec) {
  return [spec](const Group& group, const Caller& call) {
    const Exercise exercise(group, spec);
    if (call(std::array{exercise.op()})) EXPECT_TRUE(exercise.Verify());
  };
}

void Exchange(const Group& group, const Caller& call, int peer, bool any_source) {
  const Message out = Message::To(group.rank(), peer, 50000);
  const Message in = Message::From(group.rank(), peer, 50000);
  if (call(std::array{out.op(), in.op().Peer(any_source ? PLAIT_ANY_SOURCE : peer)})) {
    EXPECT_TRUE(in.Verify());
  }
}

std::vector<Scenario> HostScenarios() {
  return {
      Collective({.kind = PLAIT_BROADCAST, .root = 1}),
      Collective({.kind = PLAIT_ALLREDUCE, .count = 100000}),
      Collective({.kind = PLAIT_ALLTOALLV}),
      Collective({.kind = PLAIT_ALLGATHER, .count = 9000, .memory = conformance::Memory::kShared}),
      [](const Group& group, const Caller& call) {
        Exchange(group, call, 1 - group.rank(), false);
      },
      [](const Group& group, const Caller& call) { Exchange(group, call, 1 - group.rank(), true); },
      [](const Group& group, const Caller& call) { Exchange(group, call, group.rank(), false); },
      // A message with another tag comes first, and has to be put aside.
      [](const Group& group, const Caller& call) {
        const Message in = Message::From(0, 1, 200);
        const Message out = Message::To(1, 0, 200);
        if (group.rank() == 1) return void(call(std::array{out.op(1), out.op(2)}));
        if (call(std::array{in.op(2)})) EXPECT_TRUE(in.Verify());
      },
  };
}

TEST(Allocations, EachMayFailOnShm) { FailEachAllocation("shm", HostScenarios()); }
TEST(Allocations, EachMayFailInTheCoresCollectives) {
  FailEachAllocation("unisolated", HostScenarios());
}
TEST(Allocations, EachMayFailOnTwoLevels) { FailEachAllocation("shm+example", HostScenarios()); }

TEST(Allocations, EachMayFailOnADevice) {
  for (const char* backend : {"shm", "imaginary"}) {
    FailEachAllocation(backend,
                       {Collective({}),
                        [](const Group& group, const Caller& call) {
                          Exchange(group, call, 1 - group.rank(), false);
                        }},
                       true);
  }
}

}  // namespace
}  // namespace plait::testing
