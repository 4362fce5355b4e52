// The wrapper's state for a group and for a task.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "plait/plugin.h"
#include "testing/mutants/call.h"

namespace plait::mutants {

using Bytes = std::span<std::byte>;

struct Job;

struct GroupState {
  plait_transport* inner;  // shm's.
  int rank;
  int size;
  uint64_t number;
  uint64_t calls = 0;
  std::array<uint64_t, kKinds.size()> calls_of_kind{};
  std::array<uint64_t, kKinds.size()> pending{};
  Job* last_receive = nullptr;  // Null once it is complete.

  // What effects leave for later.
  std::vector<const plait_task*> deferred{};  // Complete for the core, and not yet posted to shm.
  std::vector<std::byte> previous_output{};
  std::byte* late_target = nullptr;  // Gets `late_value` in the next post.
  std::byte late_value{};
};

// What shm gets in place of the core's task.
struct Job : plait_task {
  Job(const plait_task& task, GroupState& state);

  // From the start of the lowest block to the end of the highest.
  Bytes InputExtent() const;
  Bytes OutputExtent() const;
  // The blocks of the output that the call must change. None is empty.
  std::vector<Bytes> WrittenBlocks() const;

  const plait_task* given;  // Null once it is handed back.
  GroupState& group;
  Call call;
  uint64_t received = UINT64_MAX;  // The length of a receive's message, once that is known.
  bool fires = false;
  bool completes_early = false;
  bool overtakes = false;  // It is matched before the previous receive.
  bool recalled = false;   // It is being taken back from shm, to be posted again.
  uint64_t salt = 0;       // For an effect's random choices.
  std::vector<std::vector<std::byte>> saved;
  std::vector<uint64_t> packed_offsets;
  alignas(16) std::array<std::byte, PLAIT_TASK_SCRATCH_BYTES> space;
};

// Counts the job among its group's, and fills in its call.
void Admit(Job& job, const plait_shared_heap& heap);

}  // namespace plait::mutants
