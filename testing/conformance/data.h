// What each rank puts into a call, element by element.
#pragma once

#include <cstdint>
#include <vector>

#include "testing/conformance/reference.h"
#include "testing/conformance/spec.h"

namespace plait::conformance {

// Set once in each rank, from --seed.
inline uint64_t data_seed = 0;

// Special values meet in pairs: two ranks have them, and the others leave the result alone. So the
// result does not depend on the order of reducing. Any 1,000 elements in a row of one class
// have every pair of it.
class TestData {
 public:
  TestData(const Spec& spec, int ranks);

  Bits Element(int rank, uint64_t index) const;
  Expectation Reduced(uint64_t index) const;

 private:
  ValueClass ClassAt(uint64_t index) const;
  Bits PairedElement(const std::vector<Bits>& firsts, int rank, uint64_t index) const;

  Spec spec_;
  int ranks_;
  uint64_t key_;
  std::vector<Bits> specials_;
  std::vector<Bits> nans_;
  std::vector<Bits> subnormals_;
  Bits identity_;  // Of a sum, product or xor.
};

}  // namespace plait::conformance
