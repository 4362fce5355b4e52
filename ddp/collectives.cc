#include "ddp/collectives.h"

#include <numeric>

namespace plait::ddp {
namespace {

constexpr uint64_t kLargeBytes = 256 << 10;
constexpr uint64_t kPackedBytes = 4 << 20;

bool IsSmall(std::span<std::byte> tensor) { return tensor.size() < kLargeBytes; }

}  // namespace

void CoalescedBroadcast::Run(Communicator& comm, std::span<const std::span<std::byte>> tensors,
                             int32_t root, void* stream) {
  const Memory& memory = comm.memory();
  while (!tensors.empty()) {
    uint64_t bytes = 0;
    size_t count = 0;
    for (; count < tensors.size() && bytes + kLargeBytes <= kPackedBytes; ++count) {
      const std::span<std::byte> tensor = tensors[count];
      if (IsSmall(tensor)) {
        bytes += tensor.size();
      } else {
        comm.Post(Broadcast(tensor.data(), tensor.size(), root), stream);
      }
    }
    // Earlier copies may still read this memory, which growing frees.
    memory.WaitStream(stream, memory.own_stream());
    if (bytes > packed_.bytes()) memory.Synchronize(stream);
    std::byte* const packed = packed_.Reserve(memory, bytes);
    const auto copy_small = [&](bool packs) {
      std::byte* next = packed;
      for (const std::span<std::byte> tensor : tensors.first(count)) {
        if (!IsSmall(tensor)) continue;
        memory.Copy(packs ? next : tensor.data(), packs ? tensor.data() : next, tensor.size(),
                    stream);
        next += tensor.size();
      }
    };
    if (comm.rank() == root) copy_small(true);
    if (bytes != 0) comm.Post(Broadcast(packed, bytes, root), stream);
    comm.Follow(stream);
    if (comm.rank() != root) copy_small(false);
    // The next call may be on another stream, and overwrite what these copies read.
    comm.blocks() ? memory.Synchronize(stream) : memory.WaitStream(memory.own_stream(), stream);
    tensors = tensors.subspan(count);
  }
}

void GatheredRows::Run(Communicator& comm, const Parameter& parameter, const Rows& own,
                       void* stream) {
  counts_.assign(comm.size(), own.count);
  comm.PostAllgather(counts_);
  comm.AwaitAllOnHost();
  rows_.count = std::accumulate(counts_.begin(), counts_.end(), uint64_t{0});
  if (rows_.count == 0) return;
  const auto gather = [&](const void* input, ScratchBuffer& output, plait_type type,
                          uint64_t each) {
    for (uint64_t& count : counts_) count *= each;
    void* const whole = output.Reserve(comm.memory(), rows_.count * each * plait_type_size(type));
    comm.Post(Op(PLAIT_ALLGATHERV)
                  .Buffers(input, whole, own.count * each, type)
                  .OutputBlocks(counts_.data()),
              stream);
    return whole;
  };
  rows_.indices = static_cast<int64_t*>(gather(own.indices, indices_, PLAIT_INT64, 1));
  rows_.values = gather(own.values, values_, parameter.type, parameter.row);
  comm.Follow(stream);
}

}  // namespace plait::ddp
