// What a rank has sent arrives, though it leaves without destroying the group.
#include <unistd.h>

#include <list>
#include <thread>

#include "testing/harness/engines.h"
#include "testing/plugins/wrapper.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

// Returns once the loss of `rank` has outlasted the core's grace, which is the thing tested.
void ComeLate(const Group& group, int rank) {
  while (std::ranges::count(group.LostRanks(), rank) == 0) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(120ms);
}

[[noreturn]] void Vanish() { _exit(::testing::Test::HasFailure() ? 1 : 0); }

TEST(Vanishing, ABroadcastReachesPromptAndLateRanks) {
  EXPECT_TRUE(RunRanks(3, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    world.Barrier();
    int value = config.rank == 0 ? 42 : 0;
    if (config.rank == 2) ComeLate(world, 0);
    world.Run(Broadcast(&value, 1, 0));
    if (config.rank == 0) Vanish();
    EXPECT_EQ(value, 42);
    EXPECT_TRUE(FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_PEER_LOST, {"rank 0 died"}));
  }));
}

TEST(Vanishing, AReductionReachesALateRoot) {
  EXPECT_TRUE(RunRanks(3, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    world.Barrier();
    const int own = config.rank + 1;
    int sum = 0;
    if (config.rank == 0) ComeLate(world, 1);
    world.Run(Op(PLAIT_REDUCE).Buffers(&own, &sum, 1).Peer(0));
    if (config.rank != 0) Vanish();
    EXPECT_EQ(sum, 6);
  }));
}

// The sender also leaves a large send unfinished, and a small one behind that.
void ReceiveLate(GroupConfig config, const char* backend, int source) {
  config.backend = backend;
  const Group world = Group::Create(config);
  std::vector<int> large(1 << 18);
  world.Barrier();
  if (config.rank == 0) {
    for (int value = 0; value < 5; ++value) world.Run(Send(&value, 1, 1));
    const Request unfinished = world.Post(Send(large.data(), large.size(), 1).Tag(1));
    world.Run(Send(large.data(), 1, 1).Tag(1));
    Vanish();
  }
  ComeLate(world, 0);
  const auto fails = [&](uint32_t tag) {
    return FailsWith([&] { world.Run(Recv(large.data(), large.size(), source).Tag(tag)); },
                     PLAIT_ERROR_PEER_LOST, {"rank 0 died"});
  };
  for (int expected = 0; expected < 5; ++expected) {
    int value = -1;
    EXPECT_EQ(world.Run(Recv(&value, 1, source)).source, 0);
    EXPECT_EQ(value, expected);
    if (expected == 2) EXPECT_TRUE(fails(1));
  }
  EXPECT_TRUE(fails(0));
}

TEST(Vanishing, SendsReachALateReceiver) {
  for (const int source : {0, int{PLAIT_ANY_SOURCE}}) {
    EXPECT_TRUE(RunRanks(2, [&](const GroupConfig& config) { ReceiveLate(config, "shm", source); }))
        << "from " << source;
  }
}

// A plugin that keeps every send of the user's until it is closed.
struct Hoarded : plait_task {
  int value;
  alignas(16) std::array<char, PLAIT_TASK_SCRATCH_BYTES> space;
};
std::list<Hoarded>& Hoard() {
  static auto* const hoard = new std::list<Hoarded>;
  return *hoard;
}
Wrapped hoarder;

const plait_plugin* HoardingEntry(const plait_host* host) {
  hoarder = WrapExample(host, [](const plait_task* task, const plait_outcome* outcome) {
    if (Hoard().remove_if([&](const Hoarded& each) { return &each == task; }) != 0) return;
    hoarder.host->complete(task, outcome);
  });
  static plait_plugin table = *hoarder.inner;
  table.name = "hoarding";
  table.capabilities &= ~PLAIT_CAPABILITY_PEER_ISOLATION;  // One hoard serves one transport.
  table.post = [](plait_transport* self, const plait_task* const* tasks, uint64_t count) {
    for (const plait_task* task : std::span(tasks, count)) {
      if (task->kind != PLAIT_SEND || task->channel != 0) {
        hoarder.inner->post(self, &task, 1);
        continue;
      }
      Hoarded& kept = Hoard().emplace_back(Hoarded{*task, *static_cast<const int*>(task->input)});
      kept.input = &kept.value;
      kept.scratch = kept.space.data();
      hoarder.host->complete(task, nullptr);
    }
  };
  table.close = [](plait_transport* self) {
    std::vector<const plait_task*> tasks;
    for (const Hoarded& kept : Hoard()) tasks.push_back(&kept);
    hoarder.inner->post(self, tasks.data(), tasks.size());
    while (!Hoard().empty()) hoarder.inner->progress(self);
    hoarder.inner->close(self);
  };
  return &table;
}

TEST(Exiting, DeliversWhatThePluginStillBuffers) {
  EXPECT_TRUE(RunRanks(2, [](GroupConfig config) {
    Check(plait_backend_register(HoardingEntry));
    config.backend = "hoarding";
    const Group world = Group::Create(config);
    int value = 42;
    if (config.rank == 0) {
      int never = 0;
      const Request pending = world.Post(Recv(&never, 1, PLAIT_ANY_SOURCE));
      world.Run(Send(&value, 1, 1));
      std::exit(0);
    }
    value = 0;
    world.Run(Recv(&value, 1, 0));
    EXPECT_EQ(value, 42);
    EXPECT_TRUE(FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_PEER_LOST, {"rank 0 exited"}));
  }));
}

TEST(Exiting, LeavesAPluginOfAnEarlierAbiOpen) {
  EXPECT_TRUE(RunRanks(1, [](GroupConfig config) {
    Check(plait_backend_register([](const plait_host* host) -> const plait_plugin* {
      static plait_plugin table = *HoardingEntry(host);
      table.abi_minor = 1;
      table.close = [](plait_transport* /*self*/) { std::abort(); };
      return &table;
    }));
    config.backend = "hoarding";
    const Group world = Group::Create(config);
    std::exit(0);
  }));
}

TEST(Exiting, GivesOtherThreadsNoError) {
  EXPECT_TRUE(RunRanks(1, [](GroupConfig config) {
    config.backend = "example";
    static const auto* const world = new Group(Group::Create(config));
    static std::atomic<bool> running = false;
    std::thread([] {
      for (;; running = true) world->Barrier();
    }).detach();
    while (!running) std::this_thread::yield();
  }));
}

}  // namespace
}  // namespace plait::testing
