// What decides which calls a test draws. Every rank has the same, and so draws the same calls.
#pragma once

#include <concepts>
#include <cstdint>
#include <vector>

#include "testing/conformance/reference.h"
#include "testing/conformance/spec.h"

namespace plait::conformance {

enum class Level : uint8_t { kSmoke, kQuick, kFull, kSoak };

struct Campaign {
  Level level;
  uint64_t seed;
  uint64_t capabilities;  // Declared, or supplied by the core.
  bool on_device;
  std::vector<int> groups;           // The size of each group that the test runs on.
  std::vector<uint64_t> thresholds;  // Sizes in bytes at which the backend may change its method.
};

struct Draw {
  int group;  // An index into Campaign::groups.
  Spec spec;
};

// The same on every machine, which <random>'s distributions are not.
class Random {
 public:
  Random(uint64_t seed, uint64_t stream) : key_(Scramble(seed, stream)) {}

  uint64_t Below(uint64_t bound) { return Scramble(key_, ++draws_) % bound; }

  template <typename Items>
  auto OneOf(const Items& items) {
    return items[Below(std::size(items))];
  }

  template <typename Item>
  void Shuffle(std::vector<Item>& items) {
    for (size_t left = items.size(); left > 1; --left)
      std::ranges::swap(items[left - 1], items[Below(left)]);
  }

 private:
  uint64_t key_;
  uint64_t draws_ = 0;
};

}  // namespace plait::conformance
