// Runs an operation on a plugin that moves device memory: natively, or else by the core's
// algorithms on the operation's stream.
#pragma once

#include "core/device/device_op.h"
#include "core/operation/abi_gate.h"

namespace plait::core {

Routine RunOnDevice(DeviceOp& op, const AbiGate& gate);

}  // namespace plait::core
