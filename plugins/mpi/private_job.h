// An MPI job for ranks that mpirun did not start. Rank 0 starts an mpirun whose processes are mere
// placeholders, and each rank takes the identity of one.
#pragma once

#include <chrono>
#include <filesystem>

#include "plait/plugin.h"
#include "plugins/mpi/process_state.h"

namespace plait::mpi {

// How long `open` waits for anything before it asks the core again.
constexpr std::chrono::milliseconds kCheckPause(2);

struct PrivateJob {
  Variables variables;              // For MPI_Init.
  std::filesystem::path directory;  // Needed only until every rank has returned from that.
};

// Every rank calls this. The job lasts until the last of these processes has gone.
PrivateJob JoinPrivateJob(const plait_setup& setup);

}  // namespace plait::mpi
