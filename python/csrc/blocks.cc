#include "python/csrc/blocks.h"

#include <algorithm>

#include "python/csrc/arguments.h"

namespace plait::python {
namespace {

std::vector<uint64_t> OnePerRank(PyObject* values, const char* name, int ranks, uint64_t parts) {
  // Beyond any memory, and low enough that the sum over all ranks cannot overflow.
  constexpr int64_t kMostParts = int64_t{1} << 47;
  std::vector<uint64_t> numbers =
      ToIntegers(values, name, kMostParts / std::max<int64_t>(parts, 1));
  if (std::ssize(numbers) != ranks) {
    Fail("it takes ", name, " for each of the ", ranks, " ranks, but got ", numbers.size());
  }
  return numbers;
}

}  // namespace

Blocks::Blocks(PyObject* counts, PyObject* offsets, int ranks, uint64_t parts) {
  if (counts == Py_None) Fail("counts are missing; give them for each array that has blocks");
  counts_ = elements_ = OnePerRank(counts, "a count", ranks, parts);
  if (offsets != Py_None) offsets_ = OnePerRank(offsets, "an offset", ranks, parts);
  for (int rank = 0; rank < ranks; ++rank) {
    const uint64_t begin = offsets_.empty() ? end_ : offsets_[rank];
    if (counts_[rank] != 0) end_ = std::max(end_, begin + counts_[rank]);
  }
  for (uint64_t& each : counts_) each *= parts;
  for (uint64_t& each : offsets_) each *= parts;
}

void Blocks::RequireFit(uint64_t elements, const char* array) const {
  if (offsets_.empty() ? end_ == elements : end_ <= elements) return;
  Fail(array, " has ", elements, " elements, but ",
       offsets_.empty() ? "its counts add up to " : "its blocks end at ", end_,
       "; counts and offsets are in elements, not rows or bytes");
}

}  // namespace plait::python
