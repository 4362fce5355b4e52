// A task's failure, as a plugin, a device or an algorithm reported it on this rank. The failure
// policy turns it into the Cause that the user sees.
#pragma once

#include <new>
#include <string>

#include "plait/plugin.h"

namespace plait::core {

// A failure must be reported even if there is no memory for its text.
template <typename Format>
std::string TryFormat(Format format) {
  try {
    return format();
  } catch (const std::bad_alloc&) {
    return "out of memory";  // Short enough to need no allocation.
  }
}

// None of these functions throws. `rank` is this rank.
struct Fault {
  static Fault FromOutcome(const plait_task& task, const plait_outcome& outcome, int rank);
  // For one of the core's own receives, which must be filled exactly.
  static Fault FromWrongLength(const plait_task& task, const plait_outcome& outcome, int rank);
  // For the exception being handled. A negative `rank` is left out of the message.
  static Fault FromException(int rank);
  Fault Copy() const {
    return {status, peer, TryFormat([&] { return message; })};
  }

  plait_status status;
  int peer;
  std::string message;
};

}  // namespace plait::core
