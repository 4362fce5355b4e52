// Where each rank's block lies in an array of a "V" form.
#pragma once

#include <cstdint>
#include <vector>

#include "python/csrc/interpreter.h"

namespace plait::python {

class Blocks {
 public:
  Blocks() = default;
  // Both are in the array's elements, each of which is `parts` of Plait's. `offsets` may be None.
  Blocks(PyObject* counts, PyObject* offsets, int ranks, uint64_t parts);

  // Throws unless the blocks lie within so many elements, and fill them if there are no offsets.
  void RequireFit(uint64_t elements, const char* array) const;
  uint64_t elements_of(int rank) const { return elements_[rank]; }

  // For plait_op. Null if there are none.
  const uint64_t* counts() const { return counts_.empty() ? nullptr : counts_.data(); }
  const uint64_t* offsets() const { return offsets_.empty() ? nullptr : offsets_.data(); }

 private:
  std::vector<uint64_t> elements_;
  uint64_t end_ = 0;  // Of the last block, in the array's elements.
  std::vector<uint64_t> counts_;
  std::vector<uint64_t> offsets_;
};

}  // namespace plait::python
