// Applies a task's reduction to buffers of this rank, on the host or on the team's device.
#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "core/algorithms/butterfly.h"
#include "core/executor/team.h"
#include "core/kernels/kernels.h"

namespace plait::core {

class Reducer {
 public:
  Reducer(Team& team, const plait_task& task)
      : team_(team),
        task_(task),
        kernel_(FindKernel(task.type, task.reduction)),
        divisor_(task.reduction == PLAIT_AVERAGE ? team.group_size() : 1) {}

  // `last` is for a result's final step, which also divides an average by the group's size, and
  // applies the scale.
  Routine Combine(std::span<const void* const> inputs, Bytes output, bool last) {
    if (team_.stream() != nullptr) [[unlikely]] {
      return StartOnDevice(inputs, output, last);
    }
    CombineOnHost(inputs, output, last);
    return {};
  }
  Routine Combine(const void* first, const void* second, Bytes output, bool last) {
    return Combine(std::array{first, second}, output, last);
  }
  // Combines the two halves of a row, in the order that is the same on all of its ranks.
  Routine Merge(const Butterfly& round, ConstBytes mine, ConstBytes theirs, Bytes output) {
    if (!round.even()) std::swap(mine, theirs);
    return Combine(mine.data(), theirs.data(), output, round.last());
  }
  // For a team of one rank.
  Routine Finish(const void* input, Bytes output) { return Combine({&input, 1}, output, true); }

  std::pmr::memory_resource* pool() { return team_.pool(); }

 private:
  void CombineOnHost(std::span<const void* const> inputs, Bytes output, bool last) const {
    void* const to = output.data();
    kernel_(inputs.data(), inputs.size(), &to, 1, output.size() / task_.element_bytes,
            last ? divisor_ : 1, last ? task_.scale : 1);
  }
  [[gnu::noinline]] Routine StartOnDevice(std::span<const void* const> inputs, Bytes output,
                                          bool last) {
    if (output.empty() || team_.stream()->Reduce(task_, inputs, output, last ? divisor_ : 1,
                                                 last ? task_.scale : 1)) {
      return {};
    }
    return CombineThroughHost(*this, {inputs.begin(), inputs.end()}, output, last);
  }
  static Routine CombineThroughHost(Reducer& self, std::vector<const void*> inputs, Bytes output,
                                    bool last) {
    Executor& executor = self.team_.executor();
    DeviceStream& stream = *executor.stream();
    if (self.task_.capture != 0) {
      throw Error(PLAIT_ERROR_UNSUPPORTED,
                  "this reduction runs on the host, and cannot be captured");
    }
    // Wait here, since a copy to memory that is not pinned would block until the stream is idle.
    co_await executor.UntilDrained();
    const uint64_t bytes = output.size();
    if (self.host_copy_.size() < bytes * inputs.size()) {
      self.host_copy_ = stream.Scratch(Device::Place::kHost, bytes * inputs.size());
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Bytes part = Piece(self.host_copy_, i, bytes);
      stream.Copy({static_cast<const std::byte*>(inputs[i]), bytes}, part);
      inputs[i] = part.data();
    }
    co_await executor.UntilDrained();
    self.CombineOnHost(inputs, self.host_copy_.first(bytes), last);
    stream.Copy(self.host_copy_.first(bytes), output);
  }

  Team& team_;
  const plait_task& task_;
  plait_reduce_kernel kernel_;
  uint32_t divisor_;
  Bytes host_copy_;
};

}  // namespace plait::core
