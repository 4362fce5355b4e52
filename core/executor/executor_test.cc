#include "core/executor/executor.h"

#include <array>
#include <vector>

#include <gtest/gtest.h>

#include "core/device/test_device.h"
#include "core/executor/team.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

class Wire final : public Transport {
 public:
  void Post(std::span<const plait_task* const> tasks) override {
    posted.insert(posted.end(), tasks.begin(), tasks.end());
  }
  void Complete(size_t index, plait_outcome outcome = {.bytes = 4}) const {
    Task::Of(posted.at(index)).Complete(outcome);
  }

  std::vector<const plait_task*> posted;
};

constexpr Tuning kTuning{};
std::array<std::byte, 4> data;

Routine TwoRounds(Team& team) {
  team.Send(1, data);
  team.Recv(1, data);
  co_await team.Post();
  team.Send(1, data);
  co_await team.Post();
}

Routine SendAndThrow(Team& team) {
  team.Send(1, data);
  Fail(PLAIT_ERROR_LIMIT, "no room");
  co_return;
}

Routine CopyAndWait(Team& team) {
  team.Copy(data, team.Scratch(data.size()));
  co_await team.executor().UntilDrained();
  ADD_FAILURE() << "it was resumed";
}

class OnHost : public ::testing::Test {
 protected:
  void Start(Routine routine) {
    executor.Start(wire, std::move(routine));
    executor.Step();
  }

  Wire wire;
  Executor executor{5};
  Team team{executor, 5, 8, kTuning};
};

TEST_F(OnHost, ARoundEndsWithItsLastTask) {
  Start(TwoRounds(team));
  wire.Complete(1);
  EXPECT_FALSE(executor.Step());
  // Only a device plugin may enqueue a task.
  Task::Of(wire.posted[0]).owner->OnEnqueued(Task::Of(wire.posted[0]));
  EXPECT_FALSE(executor.Step());
  wire.Complete(0);
  EXPECT_TRUE(executor.Step());
  EXPECT_FALSE(executor.done());
  wire.Complete(2);
  executor.Step();
  EXPECT_TRUE(executor.done());
}

TEST_F(OnHost, AFaultStopsTheRoutineButKeepsItsOtherTasks) {
  Start(TwoRounds(team));
  wire.Complete(0, {.status = PLAIT_ERROR_PEER_LOST, .peer = 1, .message = "reset"});
  EXPECT_EQ(executor.fault()->message, "rank 5 lost rank 1: reset");
  EXPECT_TRUE(executor.holds_tasks());
  wire.Complete(1, {.status = PLAIT_ERROR_ABORTED});
  EXPECT_FALSE(executor.Step() || executor.holds_tasks());
  EXPECT_EQ(executor.fault()->status, PLAIT_ERROR_PEER_LOST);
}

TEST_F(OnHost, AShortMessageIsAMismatch) {
  Start(TwoRounds(team));
  wire.Complete(1, {.peer = 1, .bytes = 3});
  EXPECT_EQ(executor.fault()->status, PLAIT_ERROR_MISMATCH);
}

TEST_F(OnHost, AThrowDropsTheUnpostedRound) {
  Start(SendAndThrow(team));
  EXPECT_EQ(executor.fault()->message, "no room");
  EXPECT_FALSE(executor.holds_tasks());
  executor.Reset();
  Start(TwoRounds(team));
  EXPECT_EQ(wire.posted.size(), 2U);
}

TEST_F(OnHost, TeamsNest) {
  constexpr std::array kOdd{1, 3, 5, 7};
  constexpr std::array kLastTwo{2, 3};
  Team odd(team, kOdd);
  Team last_two(odd, kLastTwo);
  EXPECT_EQ(odd.rank(), 2);
  EXPECT_EQ(last_two.rank(), 0);
  EXPECT_EQ(last_two.group_size(), 8);
  Start(TwoRounds(last_two));
  EXPECT_EQ(wire.posted[0]->peer, 7);
}

TEST_F(OnHost, ANestedTeamsScratchIsReused) {
  const Bytes kept = team.Scratch(8);
  const auto take = [&] { return Team(team, std::array{5}).Scratch(8).data(); };
  EXPECT_EQ(take(), take());
  EXPECT_NE(take(), kept.data());
}

class OnDevice : public ::testing::Test {
 protected:
  ~OnDevice() override { TestDevice::stream = PLAIT_OK; }

  Wire wire;
  const plait_task task{.provider = &TestDevice::provider(), .stream = &wire};
  DeviceStream stream{TestDevice::Get(), task, false};
  Executor executor{0, &stream};
  Team team{executor, 0, 2, kTuning};
};

TEST_F(OnDevice, ARoundEndsOnceItIsEnqueued) {
  executor.Start(wire, TwoRounds(team));
  for (size_t i = 0; i < 3; ++i) {
    executor.Step();
    EXPECT_EQ(wire.posted.at(i)->stream, task.stream);
    Task::Of(wire.posted[i]).owner->OnEnqueued(Task::Of(wire.posted[i]));
  }
  executor.Step();
  EXPECT_TRUE(executor.done() && executor.holds_tasks());
}

TEST_F(OnDevice, AnErrorOfTheStreamFailsTheRoutine) {
  TestDevice::stream = PLAIT_PENDING;
  executor.Start(wire, CopyAndWait(team));
  executor.Step();
  EXPECT_FALSE(executor.Step() || executor.fault());
  TestDevice::stream = PLAIT_ERROR_SYSTEM;
  EXPECT_FALSE(executor.Step());
  EXPECT_EQ(executor.fault()->status, PLAIT_ERROR_SYSTEM);
  EXPECT_TRUE(executor.StreamDrained());
}

}  // namespace
}  // namespace plait::core
