// Which tasks NCCL runs, and as which calls.
#pragma once

#include <optional>
#include <span>

#include "plait/plugin.h"
#include "plugins/nccl/library.h"

namespace plait::nccl {

// `ranks` is 0 for a question about the plugin in general.
bool Supports(const plait_task& task, int ranks);

// Takes one collective, or sends and receives. Returns any reduction that it made, to be destroyed
// once the communicator is ready again.
std::optional<ncclRedOp_t> Call(std::span<const plait_task* const> tasks, ncclComm_t comm,
                                int ranks);

}  // namespace plait::nccl
