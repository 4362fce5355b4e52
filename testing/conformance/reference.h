// Test data, and what reducing it must give. Shares no code with the core's kernels: it works one
// element at a time, in long double or in 64-bit integers.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::conformance {

// An element's bytes, in the low end.
using Bits = uint64_t;

std::vector<plait_type> AllTypes();
std::vector<plait_reduction> ReductionsFor(plait_type type);
int BytesOf(plait_type type);
bool IsFloat(plait_type type);

// Rounds to nearest even.
Bits EncodeFloat(plait_type type, long double value);
long double DecodeFloat(plait_type type, Bits bits);
// Half the distance from 1 to the next value.
long double UnitRoundoff(plait_type type);
std::string Show(plait_type type, Bits bits);

uint64_t Scramble(uint64_t a, uint64_t b);

// A random element that suits the reduction. Unless `rounding` is set, reducing one from each of
// `ranks` is exact in any order.
Bits MakeElement(plait_type type, plait_reduction reduction, int rank, int ranks, bool rounding,
                 uint64_t random);

struct Expectation {
  Bits bits;
  // Of floating-point results: any value this near to `exact` is right too.
  double exact = 0;
  double tolerance = 0;
  bool either_zero = false;  // A zero may have either sign, even with no tolerance.

  bool Accepts(plait_type type, Bits actual) const;
};

// `rounding` allows the error that docs/api.md states.
Expectation Reduce(plait_type type, plait_reduction reduction, std::span<const Bits> elements,
                   double scale, bool rounding);

}  // namespace plait::conformance
