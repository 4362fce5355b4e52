// Predicts a rank's next call from its earlier ones, for a program that runs in a loop. Ranks
// that have made the same calls predict the same. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

namespace plait::core {

class CallPredictor {
 public:
  explicit CallPredictor(size_t capacity) : capacity_(capacity) {}

  // Notes a call, and returns whether it was the predicted one.
  bool Add(uint64_t signature);

 private:
  size_t FindPeriod() const;

  const size_t capacity_;
  std::deque<uint64_t> history_;  // The latest first.
  size_t period_ = 1;             // It predicts the call that was made so many calls ago.
};

}  // namespace plait::core
