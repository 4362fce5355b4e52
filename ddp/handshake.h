// Before each broadcast or step, the ranks allgather what they are about to do. So a rank that has
// joined learns which collectives to shadow, and a rank that is out of step is named in an error.
#pragma once

#include <vector>

#include "ddp/communicator.h"
#include "plait/ddp.hpp"

namespace plait::ddp {

// Uneven::kThrow took effect. Every rank gets it, and the group is still usable.
class FinishedEarly : public Error {
 public:
  using Error::Error;
};

class Handshake {
 public:
  // The turn of a rank that has joined is kEnd.
  struct Intent {
    uint64_t turn;
    uint64_t uneven;
    uint64_t root;
    uint64_t last_trained;
    uint64_t sizes;     // A hash of the sizes of a broadcast's tensors.
    uint64_t identity;  // Tells apart the reducers that share a group.
    uint64_t checksum;
    uint64_t continues;  // The step adds to the last one.
  };

  struct Outcome {
    Turn turn;
    int32_t active;  // Ranks that have not joined.
    int32_t root;
    uint64_t sizes;
  };

  explicit Handshake(Communicator& comm) : comm_(comm) {}

  // No other operation may be pending. `step` is for error messages.
  void Post(const Intent& intent, uint64_t step, void* stream);
  Outcome Await();

 private:
  template <typename Call>
  void WithStepInErrors(Call call) const;
  // Throws unless two ranks that have not joined are about to do the same.
  void RequireSameIntent(size_t leader, size_t rank) const;

  Communicator& comm_;
  std::vector<Intent> intents_;
  uint64_t step_ = 0;
};

}  // namespace plait::ddp
