// How simulated NCCL connects: at the first use of an algorithm, or of a peer and direction, it
// waits on the host until the other ranks make that call too (NCCL's group.cc and transport.cc).
#pragma once

#include <nccl.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "testing/devices/nccl_kernels.h"
#include "testing/devices/wires.h"

namespace plait::simulated {

struct Failure {
  ncclResult_t result = ncclSuccess;
  const char* why = "";
};

class Connections {
 public:
  Connections(const std::string& name, int rank, int size);
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;
  ~Connections();

  // For the host's messages, which pass whatever kernels are waiting.
  Wires& bootstrap() { return bootstrap_; }
  // Device memory, which the communicator holds until it ends.
  Failure TakeBuffer();
  // Connects what the operations need.
  Failure Prepare(const std::vector<Operation>& operations);

 private:
  void ServeStrangers() const;

  Wires bootstrap_;
  int listener_;
  std::set<int> algorithms_;
  std::map<int, uint8_t> directions_;  // By peer.
  std::vector<void*> buffers_;
};

}  // namespace plait::simulated
