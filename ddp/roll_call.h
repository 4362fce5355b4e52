// Before each broadcast or step, the ranks tell each other what they are about to do. So one that
// has no batches left learns what to follow, and one that is out of step is named.
#pragma once

#include <vector>

#include "ddp/link.h"
#include "plait/ddp.hpp"

namespace plait::ddp {

// Uneven::kThrow took effect. Every rank gets it, and the group is still usable.
class FinishedEarly : public Error {
 public:
  using Error::Error;
};

class RollCall {
 public:
  // A rank that has joined intends kEnd.
  struct Answer {
    uint64_t intent;
    uint64_t uneven;
    uint64_t root;
    uint64_t last_trained;
    uint64_t sizes;     // A hash of those of a broadcast.
    uint64_t identity;  // The reducer's.
    uint64_t checksum;
    uint64_t continues;  // The step adds to the last one.
  };

  struct Outcome {
    Turn turn;
    int32_t active;  // Ranks that have not joined.
    int32_t root;
    uint64_t sizes;
  };

  explicit RollCall(Link& link) : link_(link) {}

  // Nothing else may be pending. `step` is for errors.
  void Post(const Answer& answer, uint64_t step);
  Outcome Await();

 private:
  template <typename Call>
  void Explaining(Call call) const;
  // Throws unless two ranks that have not joined are about to do the same.
  void RequireInStep(size_t leader, size_t rank) const;

  Link& link_;
  std::vector<Answer> answers_;
  uint64_t step_ = 0;
};

}  // namespace plait::ddp
