#include "core/device/call_predictor.h"

#include <algorithm>
#include <vector>

namespace plait::core {

bool CallPredictor::Add(uint64_t signature) {
  const bool predicted = !history_.empty() && history_[period_ - 1] == signature;
  history_.push_front(signature);
  if (history_.size() > capacity_) history_.pop_back();
  if (!predicted) period_ = FindPeriod();
  return predicted;
}

// The shortest distance at which the most of the latest calls were made before: the Z algorithm.
size_t CallPredictor::FindPeriod() const {
  const std::vector<uint64_t> calls(history_.begin(), history_.end());
  std::vector<size_t> matches(calls.size());
  size_t best = 1;
  for (size_t distance = 1, left = 0, right = 0; distance < calls.size(); ++distance) {
    size_t& length = matches[distance];
    if (distance < right) length = std::min(right - distance, matches[distance - left]);
    while (distance + length < calls.size() && calls[length] == calls[distance + length]) ++length;
    if (distance + length > right) {
      left = distance;
      right = distance + length;
    }
    if (length > matches[best]) best = distance;
  }
  return best;
}

}  // namespace plait::core
