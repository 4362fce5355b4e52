// Blocks double on the butterfly, in ceil(log2 N) rounds: packed in scratch, or in place. Those for
// which latency does not matter go around the ring.
#include "core/algorithms/algorithms.h"
#include "core/algorithms/halving.h"
#include "core/algorithms/mismatch_check.h"
#include "core/operation/blocks.h"

namespace plait::core {
namespace {

// In each of N - 1 hops a rank passes on the block that it got in the last. All of its links are
// busy throughout, so pieces would add nothing.
Routine RingAllgather(Team& team, const plait_task& task) {
  co_await FinishCheck(team);
  const auto output = OutputBlocks(task);
  team.Copy(Input(task), output[team.rank()]);
  for (int hop = 0; hop < team.size() - 1; ++hop) {
    team.Recv(team.RankAt(-1), output[team.RankAt(-1 - hop)]);
    team.Send(team.RankAt(1), output[team.RankAt(-hop)]);
    co_await team.Post();
  }
}

Routine InPlaceAllgather(Team& team, const plait_task& task) {
  co_await FinishCheck(team);
  const auto output = OutputBlocks(task);
  team.Copy(Input(task), output[team.rank()]);
  co_await DoublingAllgather(team, {output.base, output.Total(team.size())}, task.element_bytes);
}

// Gives the ranks of a row their places from `offset` on, with its even half before its odd half.
// Returns the end.
uint64_t Place(const Blocks<std::byte>& blocks, std::span<uint64_t> offsets, int first, int stride,
               uint64_t offset) {
  if (first + stride >= std::ssize(offsets)) return (offsets[first] = offset) + blocks.bytes(first);
  offset = Place(blocks, offsets, first, 2 * stride, offset);
  return Place(blocks, offsets, first + stride, 2 * stride, offset);
}

// In each round the halves of a row swap all their blocks. That costs a copy at the end, but it
// carries the mismatch check, and takes blocks of any lengths.
Routine PackedAllgather(Team& team, const plait_task& task) {
  const auto output = OutputBlocks(task);
  const std::span<uint64_t> offsets = team.HostArray<uint64_t>(team.size());
  const Bytes packed = team.Scratch(Place(output, offsets, 0, 1, 0));
  const auto half_with = [&](const Butterfly& round, int member) {
    const int step = 2 * round.stride();
    uint64_t bytes = 0;
    for (int rank = member % step; rank < team.size(); rank += step) bytes += output.bytes(rank);
    return packed.subspan(offsets[member % step], bytes);
  };
  team.Copy(Input(task), packed.subspan(offsets[team.rank()]));
  for (Butterfly round = Butterfly::BeforeFirst(team); round.Next();) {
    const Bytes theirs = half_with(round, round.neighbor(round.swap_source()));
    co_await Exchange(team, round, round.Swap(half_with(round, team.rank()), theirs));
  }
  for (int rank = 0; rank < team.size(); ++rank) {
    team.Copy(packed.subspan(offsets[rank], output.bytes(rank)), output[rank]);
  }
}

}  // namespace

Routine Allgather(Team& team, const plait_task& task) {
  if (SmallBlocks(team, task)) return PackedAllgather(team, task);
  if (team.tuning().fewest_rounds) return DirectExchange(team, task);
  const uint64_t bytes = OutputBlocks(task).Total(team.size());
  const bool on_ring =
      task.output_counts != nullptr || bytes / team.size() / kRingPieces >= StepBytes(team);
  const uint64_t rounds = Butterfly::Rounds(team);
  const uint64_t rounds_saved =
      (CheckIsPending(team) ? rounds : 0) + (on_ring ? team.size() - 1 - rounds : 0);
  if (bytes <= MaxChunkBytes(team) &&
      MemoryNanoseconds(bytes) < team.link().Nanoseconds(rounds_saved, 0)) {
    return PackedAllgather(team, task);
  }
  return on_ring ? RingAllgather(team, task) : InPlaceAllgather(team, task);
}

}  // namespace plait::core
