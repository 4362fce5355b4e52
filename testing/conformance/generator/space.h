// The space of legal calls: its dimensions, and which of their values go together. Size is apart,
// since it goes with everything.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "testing/conformance/generator/campaign.h"

namespace plait::conformance {

// Those that constrain others come first.
enum Dimension : uint8_t {
  kKind,
  kType,
  kReduction,
  kScale,
  kRoot,
  kInPlace,
  kOffsets,
  kMatching,
  kRoom,
  kGroup,
  kAlignment,
  kMemory,
  kPosted,
  kDimensions
};

// The values of kRoot.
enum Root : uint8_t { kFirstRank, kMiddleRank, kLastRank, kNoRoot, kRoots };

constexpr int kUnset = -1;
// For each dimension the number of a value, or kUnset.
using Point = std::array<int, kDimensions>;
constexpr Point AnyPoint() {
  Point point{};
  point.fill(kUnset);
  return point;
}

class Space {
 public:
  // Higher is better. `point` has the value under consideration in `dimension`.
  using Score = std::function<int(const Point& point, int dimension)>;

  // If `only` is given, the space has just that operation.
  explicit Space(const Campaign& campaign, std::optional<plait_kind> only = {});

  int ValuesOf(int dimension) const { return values_[dimension]; }
  int RanksAt(const Point& point) const { return campaign_.groups[point[kGroup]]; }

  // Sets what is unset, to the legal values that score best, or else at random. Returns false if
  // no legal call has the values that were set.
  bool Complete(Point& point, Random& random, const Score& score = nullptr) const;
  // The call at a complete point, with the whole elements that fit `bytes` and at least one.
  Draw At(const Point& point, uint64_t bytes, Random& random) const;
  // Any call whose block has fewer bytes than `end`.
  Draw Any(uint64_t end, Random& random) const;

 private:
  bool Has(uint64_t capability) const { return (campaign_.capabilities & capability) != 0; }
  bool IsLegal(const Point& point) const;

  const Campaign& campaign_;
  std::vector<plait_kind> kinds_;
  Point values_;
};

// From `least` to below `end`: often a power of two or beside one, and else log-uniform.
uint64_t DrawBytes(uint64_t least, uint64_t end, int element_bytes, Random& random);

}  // namespace plait::conformance
