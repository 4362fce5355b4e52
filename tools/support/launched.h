// This process as one rank of a job that mpirun, torchrun, srun or `plait run` started.
#pragma once

#include <optional>
#include <string>

namespace plait::tools {

struct Launched {
  // Nothing unless a launcher started several processes.
  static std::optional<Launched> Find();

  int rank;
  int size;
  std::string store_host;  // As a URL has it.
  std::string store_url;   // For rank 0 to serve.
};

// Equal in the processes of one host.
std::string HostIdentity();

}  // namespace plait::tools
