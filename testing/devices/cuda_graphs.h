// What the rest of the simulated driver needs to know of stream capture.
#pragma once

#include <cuda.h>

#include <bit>

#include "testing/devices/hardware.h"

namespace plait::simulated {

inline Stream* Of(CUstream stream) { return reinterpret_cast<Stream*>(stream); }
inline Event* Of(CUevent event) { return reinterpret_cast<Event*>(event); }
inline void* Of(CUdeviceptr address) { return std::bit_cast<void*>(address); }

// For the calls that CUDA deems unsafe while any thread captures in the global mode. If this thread
// has not opted out, such a call fails with error 900, and invalidates the capture.
bool InvalidatesCapture();

// These three work in and out of a capture.
CUresult RecordEvent(CUevent event, CUstream stream);
CUresult WaitForEvent(CUstream stream, CUevent event);
CUresult QueryEvent(CUevent event);
void ForgetEvent(CUevent event);

}  // namespace plait::simulated
