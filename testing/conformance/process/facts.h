// What a backend must leave as it found it, as named values in words.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

namespace plait::conformance {

// Bits, one for each requirement.
enum Aspect : uint8_t {
  kSignals = 1,
  kFloatControl = 2,
  kKernelSettings = 4,
  kLibrarySettings = 8,
  kDescriptors = 16,
  kEveryAspect = 31,
};

// "the umask" is "0022". What does not exist has no entry.
using Facts = std::map<std::string, std::string>;

// Reads the facts of the process and the calling thread. `descriptors` are the application's own.
Facts Observe(int aspects, std::span<const int> descriptors);
// Reads only the facts that a new thread inherits from the thread that starts it.
Facts ObserveInherited(int aspects);

// A line for each of the first few changes. Empty if there are none.
std::string Changes(const Facts& before, const Facts& after);

// The "Name: value" lines of the calling thread's status in /proc.
Facts ReadStatus();
// What the descriptor is open on, as /proc names it. Empty if it is closed.
std::string TargetOf(int descriptor);

// A page of the program's own. Observe reports whether it is locked in memory.
void* OwnPage();

}  // namespace plait::conformance
