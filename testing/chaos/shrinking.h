// A trial in which a job shrinks: what is to go wrong, and what the ranks tell the driver.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

#include "testing/chaos/driver.h"

namespace plait::chaos {

constexpr int kMostRanks = 8;

enum class Fault : uint8_t {
  kKill,
  kKillTwice,
  kKillAtStart,
  kStop,
  kDesynchronize,
  kSuspend,  // Every rank, for longer than the deadline. No call may fail.
  // The faults below need several hosts.
  kCloseControl,  // Control connections, again and again. No call may fail.
  kResetControl,
  kDropHost,  // The victim's host is cut off. Only a majority may go on.
  kResetHost,
};

constexpr bool BreaksControl(Fault fault) {
  return fault == Fault::kCloseControl || fault == Fault::kResetControl;
}
constexpr bool IsHarmless(Fault fault) { return fault == Fault::kSuspend || BreaksControl(fault); }
constexpr bool IsCut(Fault fault) {
  return fault == Fault::kDropHost || fault == Fault::kResetHost;
}

struct Trial {
  std::string backend;
  std::string rendezvous;
  uint64_t seed;
  Fault fault;
  int size;
  int victim;
  int second_victim;
  std::chrono::milliseconds timeout;  // The deadline, where only a deadline can end the trouble.
};

// In memory that the driver shares with the ranks.
struct Scoreboard {
  std::atomic<int> created;
  // The ranks that the fault hit; after a network cut, those in the minority. Set before the fault
  // is injected, so an error that names any other rank is wrong.
  std::array<std::atomic<bool>, kMostRanks> struck;
  // A death at the very end of group creation fails the creation on only some ranks.
  std::array<std::atomic<bool>, kMostRanks> never_joined;
  std::atomic<bool> last_blow_landed;
  std::array<std::atomic<Clock::time_point>, kMostRanks> first_error;
};

// Works, recovers from the fault and works on. Any misbehavior is a GoogleTest failure.
void RunRank(const Trial& trial, int rank, Scoreboard& board);

}  // namespace plait::chaos
