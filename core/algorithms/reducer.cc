#include "core/algorithms/reducer.h"

namespace plait::core {

Routine Reducer::StartOnDevice(std::span<const void* const> inputs, Bytes output, bool last) {
  if (output.empty() ||
      team_.stream()->Reduce(task_, inputs, output, last ? divisor_ : 1, last ? task_.scale : 1)) {
    return {};
  }
  return CombineThroughHost(*this, {inputs.begin(), inputs.end()}, output, last);
}

Routine Reducer::CombineThroughHost(Reducer& self, std::vector<const void*> inputs, Bytes output,
                                    bool last) {
  Executor& executor = self.team_.executor();
  DeviceStream& stream = *executor.stream();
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

}  // namespace plait::core
