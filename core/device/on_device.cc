#include <algorithm>

#include "core/algorithms/algorithms.h"
#include "core/device/device_op.h"
#include "core/operation/blocks.h"
#include "core/operation/traits.h"

namespace plait::core {
namespace {

bool Misaligned(const void* buffer, const plait_task& task) {
  return reinterpret_cast<uintptr_t>(buffer) % task.element_bytes != 0;
}

// Copies the input's blocks to scratch, at the same offsets.
const void* CopyInput(Team& team, const plait_task& task) {
  const auto blocks = InputBlocks(task);
  const int count = kKinds[task.kind].input == Shape::kOne ? 1 : team.size();
  const auto offset = [&](int block) -> uint64_t { return blocks[block].data() - blocks.base; };
  uint64_t bytes = 0;
  for (int block = 0; block < count; ++block) {
    if (blocks.bytes(block) != 0) bytes = std::max(bytes, offset(block) + blocks.bytes(block));
  }
  const Bytes copy = team.Scratch(bytes);
  for (int block = 0; block < count; ++block) {
    if (blocks.bytes(block) != 0) team.Copy(blocks[block], copy.subspan(offset(block)));
  }
  return copy.data();
}

}  // namespace

Routine RunOnDevice(DeviceOp& op, const AbiGate& gate) {
  Team& team = op.team;
  plait_task task = op.task;
  if (IsPointToPoint(task.kind)) {
    gate.Translate(op.executor.Add(task));
    co_return co_await team.Post();
  }
  if (task.kind != PLAIT_BARRIER && IsEmpty(task, team.size())) co_return;
  op.stream.provider_may_reduce = !gate.Hides(task);
  // A device cannot reduce a misaligned buffer. The other ranks do not know of it, and so cannot
  // switch to another algorithm; it is copied whole.
  if (kKinds[task.kind].reduces) {
    if (Misaligned(task.input, task)) task.input = CopyInput(team, task);
    if (Misaligned(task.output, task)) task.output = team.Scratch(Output(task).size()).data();
  }
  co_await RunUnchecked(team, task);
  team.Copy(Output(task), Output(op.task));
}

Routine RunInPair(DeviceOp& op, const AbiGate& gate, int peer_in_pair, void* branch) {
  Device& device = op.stream.device();
  const bool branches = op.batch->has_several_peers;
  Device::Pooled end;
  if (branches) {
    // Recorded once, before the caller's stream waits for any other peer's branch.
    Device::Pooled& start = op.batch->branch_points[op.task.stream];
    if (!start) device.Record(start = device.TakeEvent(), op.task.stream);
    device.Wait(branch, start);
    end = device.TakeEvent();
  }
  plait_task& task = op.executor.Add(op.task);
  gate.Translate(task);
  task.peer = peer_in_pair;
  if (branches) task.stream = branch;
  co_await op.team.Post();
  if (!branches) co_return;
  device.Record(end, branch);
  device.Wait(op.task.stream, end);
}

}  // namespace plait::core
