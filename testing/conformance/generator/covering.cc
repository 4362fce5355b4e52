#include "testing/conformance/generator/covering.h"

#include <algorithm>
#include <tuple>

#include "testing/conformance/generator/space.h"

namespace plait::conformance {
namespace {

// A size is the bytes of one rank's block.
struct SizeClass {
  uint64_t least;
  uint64_t end;
  // How many separate covering arrays each level has. Small calls are cheap, and more arrays
  // reach the faults that need three or four values at once.
  std::array<int, 3> arrays;
};

constexpr auto kSizeClasses = std::to_array<SizeClass>({
    {1, 1 << 17, {1, 0, 0}},
    {1, 1 << 4, {0, 3, 24}},
    {1 << 4, 1 << 7, {0, 3, 24}},
    {1 << 7, 1 << 10, {0, 3, 24}},
    {1 << 10, 1 << 13, {0, 3, 24}},
    {1 << 13, 1 << 16, {0, 2, 16}},
    {1 << 16, 1 << 19, {0, 1, 16}},
    {1 << 19, 1 << 22, {0, 1, 8}},
    {1 << 22, 9 << 19, {0, 1, 0}},
    {1 << 22, 1 << 24, {0, 0, 2}},
    {1 << 24, 9 << 21, {0, 0, 2}},
});

class CoveringArray {
 public:
  CoveringArray(const Space& space, int most_ranks, bool frugal)
      : space_(space), most_ranks_(most_ranks), frugal_(frugal) {
    for (int dimension = 0; dimension < kDimensions; ++dimension) {
      firsts_[dimension] = values_;
      values_ += space.ValuesOf(dimension);
    }
    covered_.resize(values_ * values_);
  }

  std::vector<Point> Build(Random& random) {
    std::vector<Point> points;
    const Space::Score score = [&](const Point& point, int dimension) {
      return Score(point, dimension);
    };
    for (auto [a, b, point] : Pairs(random)) {
      if (covered_[Index(point, a, b)] || !space_.Complete(point, random, score)) continue;
      for (int first = 0; first < kDimensions; ++first) {
        for (int second = 0; second < kDimensions; ++second) {
          if (Counts(point, first, second)) covered_[Index(point, first, second)] = true;
        }
      }
      points.push_back(point);
    }
    return points;
  }

 private:
  // The pairs to cover. Dimensions with many values come first, since the others then get covered
  // on the way.
  std::vector<std::tuple<int, int, Point>> Pairs(Random& random) const {
    std::vector<std::tuple<int, int, Point>> pairs;
    for (int a = 0; a < kDimensions; ++a) {
      for (int b = 0; b < a; ++b) {
        Point point = AnyPoint();
        for (point[a] = 0; point[a] < space_.ValuesOf(a); ++point[a]) {
          for (point[b] = 0; point[b] < space_.ValuesOf(b); ++point[b]) {
            pairs.emplace_back(a, b, point);
          }
        }
      }
    }
    random.Shuffle(pairs);
    std::ranges::stable_sort(pairs, std::greater(), [&](const auto& pair) {
      return space_.ValuesOf(std::get<0>(pair)) * space_.ValuesOf(std::get<1>(pair));
    });
    return pairs;
  }

  size_t Index(const Point& point, int a, int b) const {
    return (firsts_[a] + point[a]) * values_ + firsts_[b] + point[b];
  }

  // A group of one moves and reduces nothing, and a group of two has no middle rank.
  bool IsLargeEnough(const Point& point, bool for_root) const {
    const int needed = for_root && point[kRoot] == kMiddleRank ? 3 : 2;
    return space_.RanksAt(point) >= std::min(needed, most_ranks_);
  }

  bool Counts(const Point& point, int a, int b) const {
    return a == kGroup || b == kGroup || IsLargeEnough(point, a == kRoot || b == kRoot);
  }

  int Score(const Point& point, int dimension) const {
    if (dimension == kGroup && !IsLargeEnough(point, true)) return -2 * most_ranks_;
    int fresh = 0;
    for (int other = 0; other < kDimensions; ++other) {
      if (other == dimension || point[other] == kUnset) continue;
      fresh += covered_[Index(point, dimension, other)] ? 0 : 1;
    }
    return fresh * most_ranks_ - (frugal_ && dimension == kGroup ? space_.RanksAt(point) : 0);
  }

  const Space& space_;
  int most_ranks_;
  bool frugal_;  // Whether to take the smallest of equally useful groups.
  std::array<size_t, kDimensions> firsts_{};
  size_t values_ = 0;
  std::vector<bool> covered_;
};

}  // namespace

std::vector<Draw> DrawCombinations(const Campaign& campaign, std::optional<plait_kind> only) {
  const Space space(campaign, only);
  Random random(campaign.seed, 0);
  const int most_ranks = std::ranges::max(campaign.groups);
  std::vector<Draw> draws;
  for (const SizeClass& sizes : kSizeClasses) {
    for (int left = sizes.arrays.at(static_cast<int>(campaign.level)); left > 0; --left) {
      for (const Point& point :
           CoveringArray(space, most_ranks, sizes.end > 1 << 19).Build(random)) {
        const uint64_t bytes = DrawBytes(sizes.least, sizes.end, BytesOf(point[kType]), random);
        draws.push_back(space.At(point, bytes, random));
      }
    }
  }
  random.Shuffle(draws);
  return draws;
}

}  // namespace plait::conformance
