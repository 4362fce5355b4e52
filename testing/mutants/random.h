// SplitMix64. The standard library's distributions differ between its implementations, and a seed
// must give the same mutants everywhere.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace plait::mutants {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
  uint64_t Below(uint64_t limit) { return Next() % limit; }
  int Between(int least, int most) { return least + static_cast<int>(Below(most - least + 1)); }
  bool OneIn(uint64_t chances) { return Below(chances) == 0; }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return std::data(choices)[Below(choices.size())];
  }

  // One of `choices`, in proportion to its `weight`.
  template <typename Range>
  const auto& Weighted(const Range& choices) {
    int total = 0;
    for (const auto& choice : choices) total += choice.weight;
    auto choice = std::begin(choices);
    for (int left = Between(0, total - 1); left >= choice->weight; ++choice) left -= choice->weight;
    return *choice;
  }

 private:
  uint64_t state_;
};

}  // namespace plait::mutants
