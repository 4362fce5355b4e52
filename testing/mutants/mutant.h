// A mutant is shm with one fault: an effect, under a trigger of one to four conditions.
//
// The effect and the trigger's dimensions are drawn first. Then legal calls are drawn until one
// fits them, and each dimension makes a condition that is true of that call, the witness. So a
// program that shows the fault exists by construction; witness.h runs it.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "testing/mutants/conditions.h"
#include "testing/mutants/effects.h"

namespace plait::mutants {

struct Mutant {
  bool Fires(const Call& call) const {
    return effect->applies(call) &&
           std::ranges::all_of(trigger, [&](const Condition& each) { return each.holds(call); });
  }
  // The id, in hexadecimal.
  std::string Name() const;
  std::string Description() const;

  uint64_t id;  // Determines the rest, with no search.
  const Effect* effect;
  std::vector<Condition> trigger;
  Call witness;
};

// A longer list from the same seed starts with the shorter one.
std::vector<Mutant> DrawMutants(uint64_t seed, int count);

// Nothing if no mutant has that name.
std::optional<Mutant> FindMutant(const std::string& name);

// The cheapest program's call: the witness, less what the trigger does not need.
Call SimplestWitness(const Mutant& mutant);

// In elements, from one of the witness's blocks to the next.
inline uint64_t Stride(const Call& call) { return call.count + (call.offsets ? 1 : 0); }
// Of one of the witness's buffers.
inline uint64_t ExtentBytes(const Call& call, Shape shape) {
  const int later_blocks = shape == Shape::kOne ? 0 : call.ranks - 1;
  return (later_blocks * Stride(call) + call.count) * call.element_bytes();
}

}  // namespace plait::mutants
