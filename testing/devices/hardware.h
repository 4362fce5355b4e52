// Simulated accelerators. Their memory faults if the host touches it, and each stream is a thread.
// Breaking a rule that real hardware would not report ends the process, with the rule.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#pragma GCC visibility push(default)

namespace plait::simulated {

struct Stream;
struct Event;

[[noreturn]] void RuleBroken(const std::string& rule);

// SIMULATED_DEVICES, by default 8.
int DeviceCount();
// The calling thread's device, or -1. The functions below need one, and create objects on it.
int& SelectedDevice();

// Null if there is no room.
void* Allocate(uint64_t bytes);
void* AllocatePinned(uint64_t bytes);
// Frees device or pinned memory. Waits for every stream of the device, as CUDA does.
void Release(void* memory);
// A pointer through which a simulated kernel on `device` can access that device's own memory.
std::byte* Reach(const void* memory, uint64_t bytes, int device);
// For tests: all the pinned memory that there is.
uint64_t PinnedBytes();
// For tests: from now on, only this much more of the devices' memory can be in use.
void LeaveDeviceBytes(uint64_t bytes);

// A null stream is the selected device's default.
Stream* CreateStream();
void DestroyStream(Stream* stream);
void Launch(Stream* stream, std::function<void()> kernel);
// Waits for the stream if the host's side is not pinned.
void Copy(void* to, const void* from, uint64_t bytes, Stream* stream);

Event* CreateEvent();
void DestroyEvent(Event* event);
void Record(Event* event, Stream* stream);
bool Passed(const Event* event);
void StreamWait(Stream* stream, const Event* event);

// For tests: from now on the devices report a fault.
void BreakDevices();
bool DevicesBroken();

}  // namespace plait::simulated

#pragma GCC visibility pop
