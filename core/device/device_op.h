// One operation on device memory, with its own stream state and executor, so that many can be in
// flight at once. The DeviceQueue or Staging runs it. Not thread-safe.
#pragma once

#include <cstdint>
#include <optional>

#include "core/device/stream.h"
#include "core/executor/team.h"
#include "core/operation/abi_gate.h"
#include "core/operation/validate.h"

namespace plait::core {

struct DeviceOp {
  enum class Runner : uint8_t { kNone, kDeviceQueue, kStaging };

  // Larger than any buffer, so that nothing is pipelined.
  static constexpr uint64_t kOnePiece = uint64_t{1} << 57;

  DeviceOp(Device& device, const plait_task& users_task, const GroupInfo& group,
           uint64_t stage_bytes, bool staged)
      : task(users_task),
        tuning{.piece_bytes = kOnePiece, .stage_bytes = stage_bytes, .fewest_rounds = true},
        stream(device, task, staged),
        executor(group.rank, &stream),
        team(executor, group.rank, group.size, tuning) {}

  std::pmr::memory_resource* pool() { return executor.pool(); }
  // Whether it has ended, well or badly, and nothing touches its buffers any more.
  bool Finished() {
    return (executor.fault() || executor.done()) && !executor.holds_tasks() &&
           executor.StreamDrained();
  }

  const plait_task& task;
  const Tuning tuning;
  DeviceStream stream;
  Executor executor;
  Team team;
  Runner runner = Runner::kNone;

  // For the DeviceQueue.
  bool awaits_check = false;    // It may not start until the mismatch check has passed.
  bool joins_previous = false;  // It must reach the plugin in one batch with the one before it.
  std::optional<Device::LaunchSlot> launch_slot;  // Until it is on its stream.
  // For Staging.
  bool awaits_turn = false;  // An earlier receive from its source will clear this, and wake it.
};

// Runs an operation on a plugin that moves device memory: natively, or else by the core's
// algorithms on the operation's stream.
Routine RunOnDevice(DeviceOp& op, const AbiGate& gate);
// Checks a collective, and runs it on the group's `team`, whose plugin moves only host memory.
Routine RunStaged(Team& team, DeviceOp& op);

class DeviceOpOwner {
 public:
  virtual void OnEnqueued(DeviceOp& op) = 0;
  // The runner has let go of the operation.
  virtual void OnFinished(DeviceOp& op) = 0;

 protected:
  ~DeviceOpOwner() = default;
};

}  // namespace plait::core
