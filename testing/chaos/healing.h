// A trial in which a job heals: each process's part, and what the processes tell the driver.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

#include "testing/chaos/driver.h"

namespace plait::chaos {

// Processes are numbered in the order in which they start. A set of them is a bit mask.
constexpr int kMostProcesses = 32;
using ProcessSet = uint32_t;
constexpr ProcessSet Only(int process) { return ProcessSet{1} << process; }

enum class Phase : uint8_t { kStarting, kJoining, kWorking, kAdmitting, kShrinking, kLeaving };

// How a process comes into the job.
struct Entrance {
  enum class Way : uint8_t { kFound, kJoin, kMerge };

  Way way;
  int rank;  // In the group that it first creates, or the number that it asks for.
  int size;  // Of that group.
  std::string own_rendezvous{};  // Of the group that merges.
};

struct HealingTrial {
  std::string backend;
  std::string options;
  std::string first_rendezvous{};  // The founders'.
  std::string rendezvous{};        // The newcomers'.
  uint64_t seed;
  std::chrono::milliseconds timeout;
};

// What happened, in order, for the report of a failure.
class Journal {
 public:
  void Write(const std::string& who, const std::string& what);
  std::string Read() const;

 private:
  Clock::time_point start_ = Clock::now();
  std::atomic<size_t> length_;
  std::array<char, size_t{1} << 16> text_;
};

// A group that all of its members have used. A group that comes later has a higher `age`.
struct alignas(uint64_t) Epoch {
  uint32_t age;
  ProcessSet members;
};

// In memory that the driver shares with the processes.
struct HealingBoard {
  std::array<std::atomic<Phase>, kMostProcesses> phases;
  // What each asked for, or PLAIT_ANY_RANK. Set before it starts.
  std::array<int, kMostProcesses> numbers;
  // These three are set before the fault is injected.
  std::atomic<ProcessSet> killed;
  std::atomic<ProcessSet> expendable;  // They may be left out of the job.
  std::atomic<bool> silenced;          // A process has been stopped, or a host cut off.

  std::atomic<ProcessSet> left_out;
  std::atomic<uint32_t> tickets;  // Each process takes one as it enters a group.
  std::atomic<Epoch> latest;
  // How long a group last took to make, which scales the driver's delays.
  std::atomic<Clock::duration> making_time;
  std::atomic<int> admissions;         // Each group that admit gave, counted by its rank 0.
  std::atomic<int> failed_admissions;  // Those that held no newcomer.
  std::atomic<bool> over;
  Journal journal;
};

// Enters the job, and works, shrinks and admits until it is over. Any misbehavior is a GoogleTest
// failure.
void RunProcess(const HealingTrial& trial, const Entrance& entrance, int process,
                HealingBoard& board);

}  // namespace plait::chaos
