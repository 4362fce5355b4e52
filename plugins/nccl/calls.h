// Which tasks NCCL runs, and as which calls.
#pragma once

#include <span>

#include "plait/plugin.h"
#include "plugins/nccl/communicator.h"

namespace plait::nccl {

using Tasks = std::span<const plait_task* const>;

inline bool IsMessage(const plait_task& task) {
  return task.kind == PLAIT_SEND || task.kind == PLAIT_RECV;
}

bool Supports(const plait_task& task, const Ranks& ranks);

// Launches collectives, or sends and receives, as one NCCL group.
void Call(Tasks tasks, Communicator& communicator);

// For a communicator of two ranks, before its first message. NCCL connects each direction at its
// first use, and that fails if one rank has both directions in a group and the other does not.
void ConnectBothWays(Communicator& communicator, CUstream stream);

}  // namespace plait::nccl
