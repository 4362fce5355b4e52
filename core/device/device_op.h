// One operation on device memory, with its own stream state and executor, so that many can be in
// flight at once. The DeviceQueue or Staging runs it. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/device/stream.h"
#include "core/executor/team.h"
#include "core/operation/abi_gate.h"
#include "core/operation/validate.h"

namespace plait::core {

// The sends and receives of one call, which must progress together.
struct MessageBatch {
  uint64_t ticket;
  int first_peer;
  // Each peer's kernel then needs a stream of its own, which branches off the caller's.
  bool has_several_peers = false;
  std::map<void*, Device::Pooled> branch_points{};  // An event on each of the caller's streams.
};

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

  bool MayStart() const {
    const auto is_won = [](const auto& vote) { return vote(); };
    return !awaits_check || (!votes.empty() && std::ranges::all_of(votes, is_won));
  }

  const plait_task& task;
  const Tuning tuning;
  DeviceStream stream;
  Executor executor;
  Team team;
  Runner runner = Runner::kNone;

  // For the DeviceQueue.
  // It may not start until the mismatch check has passed, or it has votes and all are won.
  bool awaits_check = false;
  std::vector<std::function<bool()>> votes;
  DeviceOp* next_coalesced = nullptr;
  bool coalesced = false;               // It may be launched with the collective before it.
  std::shared_ptr<MessageBatch> batch;  // Null unless a pair's queue runs it.
  std::optional<Device::LaunchSlot> launch_slot;  // Until it is on its stream.
  // For Staging.
  bool awaits_turn = false;  // Another operation will clear this, and wake it.
  // The host's part of a send or receive that a device plugin runs. It has the same task.
  std::unique_ptr<DeviceOp> check;
};

// Runs an operation on a plugin that moves device memory: natively, or else by the core's
// algorithms on the operation's stream.
Routine RunOnDevice(DeviceOp& op, const AbiGate& gate);
// The same for a send or receive, on a plugin that is open for just its two ranks. `branch` is the
// stream to use if its batch has several peers.
Routine RunInPair(DeviceOp& op, const AbiGate& gate, int peer_in_pair, void* branch);
// Checks a collective, and runs it on the group's `team`, whose plugin moves only host memory.
Routine RunStaged(Team& team, DeviceOp& op);

class DeviceOpOwner {
 public:
  // The queue has failed, and is about to abort a plugin that is open.
  virtual void BeforeAbort(const Fault& /*fault*/) {}
  // Its turn on its stream has come.
  virtual void OnStarting(DeviceOp& /*op*/) {}
  virtual void OnEnqueued(DeviceOp& op) = 0;
  // It has its queue's first fault, though it may not have finished.
  virtual void OnFault(DeviceOp& /*op*/) {}
  // The runner has let go of the operation.
  virtual void OnFinished(DeviceOp& op) = 0;

 protected:
  ~DeviceOpOwner() = default;
};

}  // namespace plait::core
