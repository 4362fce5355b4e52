#include <atomic>
#include <memory>
#include <thread>

#include <gtest/gtest.h>

#include "core/progress/background.h"
#include "core/progress/wait.h"
#include "core/settings/settings.h"
#include "core/threads/cpu_share.h"

namespace plait::core {
namespace {

// Its one request completes at the first Advance after `ready` is set.
struct Source final : ProgressSource {
  static std::shared_ptr<Source> Make(bool needs_idle_progress = false,
                                      std::chrono::microseconds spin = 0us) {
    auto source = std::make_shared<Source>(spin);
    Background::Register(*source, needs_idle_progress);
    return source;
  }
  explicit Source(std::chrono::microseconds spin_time) : ProgressSource(spin_time) {}

  bool Advance(Time /*now*/) override {
    ++advances;
    if (!ready.exchange(false)) return false;
    state = PLAIT_COMPLETE;
    state.notify_all();
    sleepers.Wake();
    return true;
  }
  std::optional<WaitSet> PrepareToSleep() override {
    if (ready) return std::nullopt;
    Set(asleep);
    WaitSet set{kNever};
    set.descriptors.back() = plugin.fd();
    return set;
  }
  WaitSet IdleProgress(const Doorbell& /*bell*/) override {
    ++idle_turns;
    Set(idled);
    return {kNever};
  }
  bool has_work() const override { return posted && state != PLAIT_COMPLETE; }
  bool closed() const override { return is_closed; }
  void CloseAtExit() override {}

  static void Set(std::atomic<bool>& flag) {
    flag = true;
    flag.notify_all();
  }

  Doorbell plugin;
  std::atomic<plait_state> state = PLAIT_ACCEPTED;
  std::atomic<int> advances = 0;
  std::atomic<int> idle_turns = 0;
  std::atomic<bool> posted = false;
  std::atomic<bool> ready = false;
  std::atomic<bool> asleep = false;
  std::atomic<bool> idled = false;
  std::atomic<bool> is_closed = false;
};

TEST(Await, PollsOnceIfTheDeadlineHasPassed) {
  const auto source = Source::Make();
  Await(*source, {source->state}, Time(), Time());
  EXPECT_EQ(source->advances, 1);
}

TEST(Await, SleepsUntilItsDeadline) {
  const auto source = Source::Make();
  const Time deadline = After(20);
  Await(*source, {source->state}, Clock::now(), deadline);
  EXPECT_GE(Clock::now(), deadline);
  EXPECT_LT(source->advances, 200) << "it spun";
}

// Slices that are shorter than the shortest spin would never sleep if each spun anew.
TEST(Await, CountsItsSpinAcrossSlices) {
  const auto source = Source::Make(false, 5ms);
  for (const Time end = After(20); Clock::now() < end;) {
    Await(*source, {source->state}, Clock::now(), Clock::now() + kSharedSpin / 2);
  }
  EXPECT_TRUE(source->asleep);
}

TEST(Await, SpinsOnlyBrieflyForNewsOrWhereCoresAreShort) {
  for (const bool needs_peer : {false, true}) {
    if (needs_peer) CpuShare::Get().Note(4, 0.5, true);
    const auto source = Source::Make(false, 1h);
    const std::jthread waiter(
        [&] { Await(*source, {source->state, PLAIT_COMPLETE, needs_peer}, Clock::now()); });
    source->asleep.wait(false);
    source->ready = true;
    source->plugin.Ring();
  }
}

TEST(Await, WakesForThePluginOrForAnotherThread) {
  for (const bool by_plugin : {true, false}) {
    const auto source = Source::Make();
    const std::jthread waiter([&] { Await(*source, {source->state}, Clock::now()); });
    source->asleep.wait(false);
    source->ready = true;
    by_plugin ? source->plugin.Ring() : source->sleepers.Wake();
    source->state.wait(PLAIT_ACCEPTED);
    EXPECT_FALSE(source->ready);
  }
}

TEST(Background, TakesOverFromAWaiterThatGaveUp) {
  const auto source = Source::Make();
  source->posted = true;
  Await(*source, {source->state}, Clock::now(), After(1));
  ASSERT_TRUE(source->active);
  source->ready = true;
  source->plugin.Ring();
  source->state.wait(PLAIT_ACCEPTED);
}

// Another source counts the thread's wake-ups. An earlier test's post may still cause 50.
TEST(Background, DoesNotTickThroughAWaitInSlices) {
  const auto counter = Source::Make(/*needs_idle_progress=*/true);
  const auto source = Source::Make();
  source->posted = true;
  for (int slice = 0; slice < 10; ++slice) Await(*source, {source->state}, Clock::now(), After(30));
  EXPECT_LT(counter->idle_turns, 120);
  source->posted = false;
  counter->is_closed = true;
  Background::DropClosed();
}

TEST(Background, GivesIdleProgressUntilTheSourceCloses) {
  auto source = Source::Make(/*needs_idle_progress=*/true);
  source->idled.wait(false);
  source->is_closed = true;
  const std::weak_ptr<Source> watcher = std::exchange(source, nullptr);
  Background::DropClosed();
  // Makes the thread let go of the list that it sleeps on.
  const auto other = Source::Make();
  other->posted = other->ready = true;
  Background::Notify(*other, true);
  other->state.wait(PLAIT_ACCEPTED);
  EXPECT_TRUE(watcher.expired());
}

}  // namespace
}  // namespace plait::core
