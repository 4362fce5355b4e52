// What a mutant does to a call. Each effect breaks a rule of plait.h or plugin.h wherever it
// applies, given the right data: none stays within the error bound of a reduction.
#pragma once

#include <span>

#include "testing/mutants/job.h"

namespace plait::mutants {

struct Effect {
  enum Family : uint8_t { kData, kArithmetic, kMemory, kMatching, kFailure, kProcess };
  // Where the input must meet an unreadable page for the effect to show.
  enum Edge : uint8_t { kNoEdge, kInputStart, kInputEnd };

  const char* name;
  Family family;
  int weight;
  const char* words;
  bool (*applies)(const Call& call);
  void (*before)(Job& job) = nullptr;
  void (*after)(Job& job, plait_outcome& outcome) = nullptr;  // Of a job that succeeded.
  // Whether `after` would change this job's result. Null if that does not depend on the data.
  bool (*infects)(const Job& job) = nullptr;
  void (*after_every)(Job& job) = nullptr;  // Of every job that succeeded, triggered or not.
  Edge edge = kNoEdge;
  bool needs_idle_progress = false;
};

inline constexpr std::array kFamilies{"data",     "arithmetic", "memory",
                                      "matching", "failure",    "process"};

std::span<const Effect> Effects();

}  // namespace plait::mutants
