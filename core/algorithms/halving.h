// Recursive halving, and its mirror image, on the butterfly. Each takes ceil(log2 N) rounds. A rank
// moves (N - 1) / N of the buffer, as in a ring, or up to 1.27 times it if N is no power of two.
//
// After each round, the ranks of a row hold equal parts of the buffer, in the order of their
// positions. A rank's new part lies within its old one, and the two ends go to its neighbors.
#pragma once

#include <cstdint>

#include "core/executor/team.h"

namespace plait::core {

// This rank's part of `whole` after the last round.
Bytes OwnPart(const Team& team, Bytes whole, uint64_t element_bytes);

// Reduces this rank's part of `input` into `output`. Carries the mismatch check.
Routine HalvingReduceScatter(Team& team, const plait_task& task, ConstBytes input, Bytes output);

// Gives every rank all the parts of `whole`, in place.
Routine DoublingAllgather(Team& team, Bytes whole, uint64_t element_bytes);

// A broadcast in which the root sends the buffer about twice, however many ranks there are.
Routine ScatterAndAllgather(Team& team, const plait_task& task);

}  // namespace plait::core
