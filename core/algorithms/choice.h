// Chooses algorithms, and the sizes that they work in, from what all ranks agree on.
//
// The link model may be measured, and so differ from run to run. It therefore decides only what
// cannot change a result's bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/algorithms/butterfly.h"
#include "core/operation/traits.h"
#include "core/settings/settings.h"

namespace plait::core {

// ---- These affect bits, and do not use the link model.

// Whether a partial result, sent on in the task's own type, could overflow where the final one does
// not. An average of float16 gradients easily does.
inline bool PartialsMayOverflow(const plait_task& task) {
  return kTypes[task.type].narrow_range && (task.reduction == PLAIT_AVERAGE || task.scale != 1);
}

inline bool ReducesDirectly(const Team& team, const plait_task& task) {
  return team.tuning().fewest_rounds || PartialsMayOverflow(task);
}

// `block` is each rank's share of the buffer.
inline bool ReducesOnRing(const Team& team, uint64_t block) {
  return team.size() > 2 && block / kRingPieces >= team.tuning().piece_bytes;
}

// Whether a collective with a block of `count` for each rank is small enough to pack.
inline bool SmallBlocks(const Team& team, const plait_task& task) {
  return task.input_counts == nullptr && task.output_counts == nullptr &&
         task.count * task.element_bytes * team.size() <= team.tuning().small_bytes;
}

// ---- These do not affect bits.

inline uint64_t MemoryNanoseconds(uint64_t bytes) { return bytes * 1000 / kMemoryBytesPerUs; }

inline uint64_t MaxChunkBytes(const Team& team) {
  return kMaxChunkPieces * team.tuning().piece_bytes;
}

// `bytes` as a whole number of pieces, from `fewest` up to the largest chunk.
inline uint64_t InPieces(const Team& team, uint64_t bytes, uint64_t fewest) {
  const uint64_t piece = team.tuning().piece_bytes;
  return std::clamp(bytes / piece, fewest, kMaxChunkPieces) * piece;
}

// What a pipeline moves in a step. A slow link gets several pieces at once.
inline uint64_t StepBytes(const Team& team) {
  return InPieces(team, team.link().latency_bytes(), 1);
}

// What a reduction on the butterfly of `ranks` works on at a time.
inline uint64_t ChunkBytes(const Team& team, int ranks) {
  const uint64_t rounds = std::bit_width<unsigned>(ranks - 1);
  return InPieces(team, kChunkLatencies * rounds * team.link().latency_bytes(), kMinChunkPieces);
}

// Whether moving the whole buffer takes less time than one more round would.
inline bool IsLatencyBound(const Team& team, uint64_t bytes) {
  return bytes <= team.tuning().small_bytes ||
         bytes <= std::min(team.link().latency_bytes(), MaxChunkBytes(team));
}

// Whether an allreduce is faster by doubling, which moves and combines the whole buffer in each
// round, than by halving and an allgather, which take twice the rounds.
inline bool AllreducesByDoubling(const Team& team, uint64_t bytes) {
  if (bytes <= team.tuning().small_bytes) return true;
  const uint64_t rounds = Butterfly::Rounds(team);
  const uint64_t others = bytes - bytes / team.size();
  return team.link().Nanoseconds(rounds, rounds * bytes) + MemoryNanoseconds(rounds * bytes) <=
         team.link().Nanoseconds(2 * rounds, 2 * others) + MemoryNanoseconds(others);
}

}  // namespace plait::core
