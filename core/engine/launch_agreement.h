// Keeps ranks from launching calls that differ. Their kernels could finish with a wrong result,
// which later work on the stream would use before the mismatch check ends. Not thread-safe.
//
// A call is launched only if it is the predicted one, or once a vote or the check has shown that no
// rank launches another. By induction, all ranks have then launched the same calls, and so predict
// the same. Lengths that only two ranks share are predicted and voted on by those two.
#pragma once

#include <cstdint>
#include <map>

#include "core/device/call_predictor.h"
#include "core/device/device_op.h"
#include "core/membership/membership.h"

namespace plait::core {

class LaunchAgreement {
 public:
  explicit LaunchAgreement(Membership& membership) : membership_(membership) {}

  // These start the votes that the operation must wait for, if any. A collective stands for those
  // that are coalesced after it, too.
  void AddCollective(DeviceOp& op);
  void AddMessage(DeviceOp& op);

 private:
  void AddBlocks(DeviceOp& op, const plait_task& alltoall);
  void Add(DeviceOp& op, CallSeries series, uint64_t signature);

  Membership& membership_;
  std::map<CallSeries, CallPredictor> predictors_;
  uint64_t last_sequence_ = 0;
};

}  // namespace plait::core
