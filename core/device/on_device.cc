#include "core/device/on_device.h"

#include <bit>

#include "core/algorithms/algorithms.h"
#include "core/algorithms/local.h"
#include "core/operation/blocks.h"
#include "core/operation/traits.h"

namespace plait::core {
namespace {

using Place = Device::Place;

// Pieces of scratch begin at multiples of this, which devices read fastest.
constexpr uint64_t kAlignment = 256;

plait_task Part(const Work& work, plait_kind kind, uint64_t bytes) {
  const plait_task& whole = work.task();
  return {.struct_size = sizeof(plait_task),
          .kind = kind,
          .count = bytes,
          .scale = 1,
          .provider = whole.provider,
          .stream = whole.stream,
          .device = whole.device,
          .channel = kCollectiveChannel,
          .element_bytes = 1};
}

// An empty transfer is dropped, as it is on the other side.
void Send(Work& work, int peer, ConstBytes data) {
  plait_task task = Part(work, PLAIT_SEND, data.size());
  task.peer = peer;
  task.input = data.data();
  if (!data.empty()) work.Add(task);
}

void Recv(Work& work, int peer, Bytes data) {
  plait_task task = Part(work, PLAIT_RECV, data.size());
  task.peer = peer;
  task.output = data.data();
  if (!data.empty()) work.Add(task);
}

Routine Barrier(Work& work) {
  const Bytes scratch = work.Scratch(Place::kDevice, 2);
  plait_task allreduce = Part(work, PLAIT_ALLREDUCE, 1);
  allreduce.type = PLAIT_UINT8;
  allreduce.input = allreduce.output = scratch.data();
  allreduce.fingerprint = work.task().fingerprint;
  if (work.Supports(allreduce)) {
    work.Add(allreduce);
    co_return co_await work.Post();
  }
  for (int distance = 1; distance < work.size(); distance *= 2) {
    Recv(work, work.RankAt(-distance), scratch.first(1));
    Send(work, work.RankAt(distance), scratch.last(1));
    co_await work.Post();
  }
}

// Along a binomial tree.
Routine Broadcast(Work& work, const plait_task& task) {
  const int own = (work.rank() - task.peer + work.size()) % work.size();
  const int reach = own == 0 ? static_cast<int>(std::bit_ceil<unsigned>(work.size())) : own & -own;
  work.Copy(Input(task), Output(task));
  if (own != 0) Recv(work, work.RankAt(-reach), Output(task));
  co_await work.Post();
  for (int step = reach / 2; step > 0; step /= 2) {
    if (own + step < work.size()) Send(work, work.RankAt(step), Output(task));
  }
  co_await work.Post();
}

// Every block goes straight to its rank.
Routine Deliver(Work& work, const plait_task& task) {
  const KindTraits& kind = kKinds[task.kind];
  const auto given = [&](int rank) -> ConstBytes {
    if (task.input == nullptr || (kind.root == Root::kReceives && rank != task.peer)) return {};
    return kind.input == Shape::kOne ? Input(task) : InputBlocks(task)[rank];
  };
  const auto gotten = [&](int rank) -> Bytes {
    if (task.output == nullptr || (kind.root == Root::kSends && rank != task.peer)) return {};
    return kind.output == Shape::kOne ? Output(task) : OutputBlocks(task)[rank];
  };
  const ConstBytes from = given(work.rank());
  const Bytes to = gotten(work.rank());
  // The two differ only if the counts are wrong, which the check has yet to say.
  work.Copy(from.first(std::min(from.size(), to.size())), to);
  for (int distance = 1; distance < work.size(); ++distance) {
    Recv(work, work.RankAt(-distance), gotten(work.RankAt(-distance)));
    Send(work, work.RankAt(distance), given(work.RankAt(distance)));
  }
  co_await work.Post();
}

// The owner of a block combines all its parts at once, in the order of the ranks.
Routine ReduceScatter(Work& work, const plait_task& task) {
  const auto input = InputBlocks(task);
  const int size = work.size();
  const uint64_t longest = input.Longest(size);
  const uint64_t piece =
      PieceCount(std::clamp<uint64_t>(work.stage_bytes() / size, 1, longest), kAlignment) *
      kAlignment;
  const Bytes arrived = work.Scratch(Place::kDevice, piece * size);
  Bytes on_host;
  std::vector<const void*> parts(size);
  for (uint64_t index = 0; index < PieceCount(longest, piece); ++index) {
    const ConstBytes own = Piece(input[work.rank()], index, piece);
    for (int rank = 0; rank < size; ++rank) {
      const Bytes part = arrived.subspan(rank * piece, own.size());
      parts[rank] = rank == work.rank() ? own.data() : part.data();
      if (rank == work.rank()) continue;
      Recv(work, rank, part);
      Send(work, rank, Piece(input[rank], index, piece));
    }
    co_await work.Post();
    const Bytes result = Piece(Output(task), index, piece);
    if (own.empty() || work.Reduce(task, parts, result)) continue;

    // First, since a copy to memory that is not pinned would wait for the stream.
    co_await work.Until([&work] { return work.Drained(); });
    if (on_host.empty()) on_host = work.Scratch(Place::kHost, piece * size);
    for (int rank = 0; rank < size; ++rank) {
      const Bytes part = on_host.subspan(rank * piece, own.size());
      work.Copy({static_cast<const std::byte*>(parts[rank]), own.size()}, part);
      parts[rank] = part.data();
    }
    co_await work.Until([&work] { return work.Drained(); });
    Reducer(size, task).Combine(parts, on_host.first(own.size()), true);
    work.Copy(on_host.first(own.size()), result);
  }
}

Routine Reduce(Work& work, const plait_task& task) {
  std::vector<uint64_t> layout(size_t{2} * work.size());
  if (task.kind == PLAIT_ALLREDUCE) {
    const Halves halves = Halve(task, layout, work.rank(), work.size());
    co_await ReduceScatter(work, halves.scatter);
    co_await Deliver(work, halves.gather);
  } else if (task.kind == PLAIT_REDUCE) {
    layout[task.peer] = task.count;
    plait_task scatter = task;
    scatter.input_counts = layout.data();
    scatter.input_offsets = &layout[work.size()];
    co_await ReduceScatter(work, scatter);
  } else {
    co_await ReduceScatter(work, task);
  }
}

Routine RunNative(Work& work, const plait_task& task) {
  work.Add(task, true);
  co_await work.Post();
}

Routine Run(Work& work, const plait_task& task) {
  if (kKinds[task.kind].point_to_point() || work.Supports(task)) return RunNative(work, task);
  if (kKinds[task.kind].reduces) return Reduce(work, task);
  if (task.kind == PLAIT_BARRIER) return Barrier(work);
  return task.kind == PLAIT_BROADCAST ? Broadcast(work, task) : Deliver(work, task);
}

bool Misaligned(const void* buffer, const plait_task& task) {
  return reinterpret_cast<uintptr_t>(buffer) % task.element_bytes != 0;
}

// A device cannot compute on such a buffer. The other ranks do not know, so it is copied whole.
Routine RunRealigned(Work& work, const plait_task& task) {
  plait_task aligned = task;
  if (Misaligned(task.input, task)) {
    const auto blocks = InputBlocks(task);
    const int count = kKinds[task.kind].input == Shape::kOne ? 1 : work.size();
    const auto place = [&](int block) -> uint64_t { return blocks[block].data() - blocks.base; };
    uint64_t bytes = 0;
    for (int block = 0; block < count; ++block) {
      if (blocks.bytes(block) != 0) bytes = std::max(bytes, place(block) + blocks.bytes(block));
    }
    const Bytes copy = work.Scratch(Place::kDevice, bytes);
    for (int block = 0; block < count; ++block) {
      if (blocks.bytes(block) != 0) work.Copy(blocks[block], copy.subspan(place(block)));
    }
    aligned.input = copy.data();
  }
  if (Misaligned(task.output, task)) {
    aligned.output = work.Scratch(Place::kDevice, Output(task).size()).data();
  }
  co_await Run(work, aligned);
  work.Copy(Output(aligned), Output(task));
}

Routine DoNothing(Work& /*work*/) { co_return; }

}  // namespace

Routine RunOnDevice(Work& work) {
  const plait_task& task = work.task();
  const KindTraits& kind = kKinds[task.kind];
  if (!kind.point_to_point() && task.kind != PLAIT_BARRIER && IsEmpty(task, work.size())) {
    return DoNothing(work);
  }
  const bool realign =
      kind.reduces && (Misaligned(task.input, task) || Misaligned(task.output, task));
  return realign ? RunRealigned(work, task) : Run(work, task);
}

}  // namespace plait::core
