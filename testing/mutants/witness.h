// Runs a mutant's witness: a legal program, on real ranks, that makes one call under the trigger.
// All that the program can see is compared with what it sees on shm. A mutant that the suite misses
// is a gap in the suite only if this shows a difference.
#pragma once

#include <string>

#include "testing/mutants/mutant.h"

namespace plait::mutants {

enum class Fault : uint8_t { kOff, kOn };

// `wrapper` is the path of libplait_mutant.so. It tries up to `tries` sets of data. The ranks are
// forked, so the caller must have one thread and no backend loaded. Throws if shm itself fails.
bool WitnessDiffers(const Mutant& mutant, const std::string& wrapper, Fault fault, int tries = 24);

}  // namespace plait::mutants
