// A collective on device memory, piece by piece: each piece is a whole collective on the same part
// of every block, copied to the host and back.
#include <algorithm>
#include <vector>

#include "core/algorithms/algorithms.h"
#include "core/device/device_op.h"
#include "core/operation/blocks.h"
#include "core/operation/traits.h"

namespace plait::core {
namespace {

// The task's input or output, and a host buffer that holds the same piece of each of its blocks.
template <typename Byte>
class StagedBuffer {
 public:
  StagedBuffer(DeviceOp& op, Shape shape, const Blocks<Byte>& blocks, uint64_t piece)
      : blocks_(blocks),
        piece_(piece),
        counts_(shape == Shape::kOne ? 1 : op.team.size()),
        offsets_(counts_.size()) {
    if (blocks.base != nullptr)
      host_ = op.stream.Scratch(Device::Place::kHost, piece * counts_.size());
  }

  void Select(uint64_t index) {
    start_ = index * piece_;
    total_ = 0;
    for (size_t block = 0; block < counts_.size(); ++block) {
      const uint64_t bytes = blocks_.bytes(static_cast<int>(block));
      counts_[block] = PieceBytes(bytes, index, piece_) / blocks_.element_bytes;
      offsets_[block] = total_;
      total_ += counts_[block];
    }
  }

  // Gives `visit` each block's piece on the device, and on the host.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (size_t block = 0; block < counts_.size() && !host_.empty(); ++block) {
      const uint64_t bytes = counts_[block] * blocks_.element_bytes;
      if (bytes == 0) continue;
      visit(blocks_[static_cast<int>(block)].subspan(start_, bytes),
            host_.subspan(offsets_[block] * blocks_.element_bytes, bytes));
    }
  }

  void* host() const { return total_ != 0 ? host_.data() : nullptr; }
  const uint64_t* counts() const { return blocks_.counts != nullptr ? counts_.data() : nullptr; }
  const uint64_t* offsets() const { return blocks_.counts != nullptr ? offsets_.data() : nullptr; }

 private:
  Blocks<Byte> blocks_;
  uint64_t piece_;
  std::vector<uint64_t> counts_;
  std::vector<uint64_t> offsets_;
  Bytes host_;
  uint64_t start_ = 0;
  uint64_t total_ = 0;
};

// The group's executor runs this routine, and the operation's own only watches the stream.
Routine AwaitDevice(Team& team, DeviceOp& op) {
  Executor& watcher = op.executor;
  co_await team.executor().Until(
      [&watcher] { return watcher.StreamReady() && watcher.StreamDrained(); });
  if (!watcher.fault()) co_return;
  team.executor().Fail(*watcher.fault());
  co_await team.executor().Until(nullptr);
}

}  // namespace

Routine RunStaged(Team& team, DeviceOp& op) {
  const plait_task& task = op.task;
  const KindTraits& kind = kKinds[task.kind];
  const int size = team.size();
  co_await AwaitDevice(team, op);
  co_await CheckCollective(team, task);

  uint64_t longest = std::max(InputBlocks(task).Longest(size), OutputBlocks(task).Longest(size));
  if (task.kind == PLAIT_ALLTOALLV) {
    plait_task agree = Uint64Task(PLAIT_ALLREDUCE, &longest, &longest, 1, task);
    agree.reduction = PLAIT_MAX;
    co_await RunUnchecked(team, agree);
  }
  if (longest == 0) co_return;

  const int blocks = kind.input == Shape::kOne && kind.output == Shape::kOne ? 1 : size;
  const uint64_t piece =
      std::min(longest, std::max<uint64_t>(8, op.tuning.stage_bytes / blocks / 8 * 8));
  StagedBuffer input(op, kind.input, InputBlocks(task), piece);
  StagedBuffer output(op, kind.output, OutputBlocks(task), piece);
  for (uint64_t index = 0; index < PieceCount(longest, piece); ++index) {
    input.Select(index);
    output.Select(index);
    input.ForEach([&](ConstBytes device, Bytes host) { op.stream.Copy(device, host); });
    co_await AwaitDevice(team, op);

    plait_task part = task;
    part.provider = nullptr;
    part.stream = nullptr;
    part.device = 0;
    part.count = PieceBytes(task.count * task.element_bytes, index, piece) / task.element_bytes;
    part.input = input.host();
    part.input_counts = input.counts();
    part.input_offsets = input.offsets();
    part.output = output.host();
    part.output_counts = output.counts();
    part.output_offsets = output.offsets();
    const Executor::ScratchScope scope(team.executor());
    co_await RunUnchecked(team, part);
    output.ForEach([&](Bytes device, ConstBytes host) { op.stream.Copy(host, device); });
  }
  co_await AwaitDevice(team, op);
}

}  // namespace plait::core
