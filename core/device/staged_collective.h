// A collective on device memory, for a plugin that moves only the host's.
#pragma once

#include "core/device/device_op.h"

namespace plait::core {

// Checks the call, and runs it piece by piece: each is a whole collective on the same part of every
// block, copied to the host and back.
Routine RunStaged(Team& team, DeviceOp& op);

}  // namespace plait::core
