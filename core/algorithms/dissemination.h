#pragma once

#include "core/executor/team.h"

namespace plait::core {

// In round k, a rank sends `own` to the rank 2^k ahead, receives into `heard`, and calls `merge` to
// fold that into `own`. After ceil(log2 N) rounds it has heard of every rank, of some twice.
template <typename Merge>
Routine Disseminate(Team& team, ConstBytes own, Bytes heard, Merge merge) {
  for (int distance = 1; distance < team.size(); distance *= 2) {
    team.Recv(team.RankAt(-distance), heard);
    team.Send(team.RankAt(distance), own);
    co_await team.Post();
    merge();
  }
}

}  // namespace plait::core
