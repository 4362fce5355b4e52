#include "core/engine/wait.h"

#include <poll.h>
#include <sched.h>

#include <array>

#include "core/abi/guard.h"
#include "core/abi/sized.h"
#include "core/engine/background.h"
#include "core/os/crowding.h"
#include "core/os/per_thread.h"

namespace plait::core {
namespace {

constexpr int kPollsPerLook = 31;
// How long a thread with a core to itself polls before it offers the core to others.
constexpr auto kSelfishSpin = 5us;

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// If this thread shares its core, polling only delays the rank that it waits for.
thread_local Crowding crowding;

Time Yield(Time before) {
  sched_yield();
  const Time after = Clock::now();
  crowding.NoteYield(after - before, TimesSwitchedOut);
  return after;
}

void Sleep(Engine& engine, Goal goal, Time give_up) {
  std::optional<Doorbell>& bell = PerThread<std::optional<Doorbell>>();
  if (!bell || bell->inherited()) bell.emplace();
  engine.sleepers().Add(*bell);
  std::array<pollfd, 1 + Transports::kLanes> polled{{{bell->fd(), POLLIN, 0}}};
  if (const std::optional<Engine::Nap> nap = engine.PrepareNap(); nap && !goal.reached()) {
    for (int lane = 0; lane < Transports::kLanes; ++lane) {
      polled[1 + lane] = {nap->descriptors[lane], POLLIN, 0};
    }
    PollUntil(polled, std::min(nap->until, give_up));
  }
  engine.sleepers().Remove(*bell);
  if (polled[0].revents != 0) bell->Clear();
}

// Polls a few times without looking at the clock. Returns whether anything happened.
bool Poll(Engine& engine, Goal goal, Time now) {
  for (int polls = PollsPerLook(); polls > 0; --polls) {
    if (engine.Advance(now) || goal.reached()) return true;
    // Not every time, since a pause is as long as a trip between cores.
    if (polls % 8 == 0) Relax();
  }
  return false;
}

void AwaitSlowly(Engine& engine, Goal goal, Time give_up) {
  Time now = Clock::now();
  Time idle_since = now;
  while (!goal.reached() && now < give_up) {
    const bool changed = Poll(engine, goal, now) || Background::AdvanceOthers(engine, now);
    if (goal.reached()) return;
    now = Clock::now();
    if (changed) {
      idle_since = now;
    } else if (now - idle_since >= engine.settings().spin) {
      Sleep(engine, goal, give_up);
      now = Clock::now();
    } else if (crowding.crowded() || now - idle_since >= kSelfishSpin) {
      now = Yield(now);
    }
  }
}

}  // namespace

int PollsPerLook() { return crowding.crowded() ? 1 : kPollsPerLook; }

void Await(Engine& engine, Goal goal, Time now, Time give_up) noexcept {
  if (goal.reached()) return;
  if (give_up <= now) {
    Guard([&] { engine.Advance(now); });
    return;
  }
  Guard([&] { Poll(engine, goal, now); });
  if (goal.reached()) return;

  ++engine.waiters;
  // Out of memory or descriptors, it still cannot return while the plugin has the buffers.
  while (Guard([&] { AwaitSlowly(engine, goal, give_up); }) != PLAIT_OK) {
    std::this_thread::sleep_for(1ms);
  }
  if (--engine.waiters == 0 && engine.has_work()) Guard([&] { Background::Attend(engine, false); });
}

void CheckResult(const plait_result* result) {
  if (result != nullptr) CheckSized(result, "plait_result");
}

plait_status Report(const Request& request, plait_result* result, plait_state goal) {
  const plait_state state = request.state.load(std::memory_order_acquire);
  if (state != PLAIT_COMPLETE) {
    if (result != nullptr) WriteSized({.state = state, .status = PLAIT_PENDING}, result);
    return state >= goal ? PLAIT_OK : PLAIT_PENDING;
  }
  if (result != nullptr) WriteSized(request.result, result);
  const plait_status status = request.result.status;
  return status == PLAIT_OK ? PLAIT_OK : SetError(status, request.message);
}

}  // namespace plait::core
