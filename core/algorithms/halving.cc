#include "core/algorithms/halving.h"

#include <array>

#include "core/algorithms/butterfly.h"
#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/reducer.h"

namespace plait::core {
namespace {

// In bytes from the start of the buffer.
struct Range {
  template <typename Byte>
  std::span<Byte> Of(std::span<Byte> held, uint64_t held_from = 0) const {
    return held.subspan(begin - held_from, end - begin);
  }

  uint64_t begin;
  uint64_t end;
};

// Where part `index` of `parts` begins.
uint64_t Boundary(uint64_t bytes, uint64_t element_bytes, uint64_t index, uint64_t parts) {
  const uint64_t count = bytes / element_bytes;
  return (count / parts * index + count % parts * index / parts) * element_bytes;
}

// How one round of halving divides the buffer, as this rank sees it.
struct Division {
  Division(const Butterfly& round, uint64_t bytes, uint64_t element_bytes) {
    const auto at = [&](int index, int parts) {
      return Boundary(bytes, element_bytes, index, parts);
    };
    const int position = round.position();
    const int own_half = (round.row_size() + (round.even() ? 1 : 0)) / 2;
    const uint64_t middle = at((position + 1) / 2, round.row_size() - own_half);
    kept = {at(position, round.row_size()), at(position + 1, round.row_size())};
    given = {
        {{at(position / 2, own_half), kept.begin}, {kept.end, at(position / 2 + 1, own_half)}}};
    taken = {{{kept.begin, middle}, {middle, kept.end}}};
  }

  Range kept{};
  std::array<Range, 2> given{};  // By side: the rest of the old part.
  std::array<Range, 2> taken{};  // By side: what each neighbor has of `kept`.
};

}  // namespace

Bytes OwnPart(const Team& team, Bytes whole, uint64_t element_bytes) {
  return Range{Boundary(whole.size(), element_bytes, team.rank(), team.size()),
               Boundary(whole.size(), element_bytes, team.rank() + 1, team.size())}
      .Of(whole);
}

Routine HalvingReduceScatter(Team& team, const plait_task& task, ConstBytes input, Bytes output) {
  Reducer reducer(team, task);
  if (team.size() == 1) co_return co_await reducer.Finish(input.data(), output);
  const Executor::ScratchScope scope(team.executor());
  // Two buffers take turns: one is sent from, while the other is received into.
  const uint64_t half = input.size() / 2 + task.element_bytes;
  std::array scratch{team.Scratch(half), team.Scratch(team.size() > 2 ? half : 0)};
  ConstBytes held = input;
  uint64_t held_from = 0;
  for (Butterfly round = Butterfly::BeforeFirst(team); round.Next();) {
    const Division division(round, input.size(), task.element_bytes);
    const ConstBytes mine = division.kept.Of(held, held_from);
    const Bytes theirs = scratch[0].first(mine.size());
    Butterfly::Messages messages;
    for (const Butterfly::Side side : Butterfly::kSides) {
      messages.to[side] = division.given[side].Of(held, held_from);
      messages.from[side] = division.taken[side].Of(theirs, division.kept.begin);
    }
    co_await Exchange(team, round, messages);
    co_await reducer.Merge(round, mine, theirs, round.last() ? output : theirs);
    held = theirs;
    held_from = division.kept.begin;
    std::swap(scratch[0], scratch[1]);
  }
}

Routine DoublingAllgather(Team& team, Bytes whole, uint64_t element_bytes) {
  for (Butterfly round = Butterfly::AfterLast(team); round.Previous();) {
    const Division division(round, whole.size(), element_bytes);
    for (const Butterfly::Side side : Butterfly::kSides) {
      team.Recv(round.neighbor(side), division.given[side].Of(whole));
      team.Send(round.neighbor(side), division.taken[side].Of(whole));
    }
    co_await team.Post();
  }
}

// The root's half of a row has the data for the scatter, and so needs none in the allgather.
Routine ScatterAndAllgather(Team& team, const plait_task& task) {
  const int root = task.peer;
  const Bytes output = Output(task);
  const ConstBytes source = team.rank() == root ? Input(task) : output;
  for (Butterfly round = Butterfly::BeforeFirst(team); round.Next();) {
    if (!round.InRow(root)) continue;
    const Division division(round, output.size(), 1);
    for (const Butterfly::Side side : Butterfly::kSides) {
      round.InOwnHalf(root) ? team.Send(round.neighbor(side), division.given[side].Of(source))
                            : team.Recv(round.neighbor(side), division.taken[side].Of(output));
    }
    co_await team.Post();
  }
  team.Copy(source, output);
  for (Butterfly round = Butterfly::AfterLast(team); round.Previous();) {
    const Division division(round, output.size(), 1);
    const bool needs = !round.InOwnHalf(root);
    const bool neighbors_need = !round.InRow(root) || !needs;
    for (const Butterfly::Side side : Butterfly::kSides) {
      if (needs) team.Recv(round.neighbor(side), division.given[side].Of(output));
      if (neighbors_need) team.Send(round.neighbor(side), division.taken[side].Of(output));
    }
    co_await team.Post();
  }
}

}  // namespace plait::core
