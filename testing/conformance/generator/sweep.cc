#include "testing/conformance/generator/sweep.h"

#include <algorithm>
#include <numeric>

#include "testing/conformance/generator/space.h"

namespace plait::conformance {
namespace {

struct Grid {
  uint64_t steps;              // Random sizes in each octave, beside the power of two.
  uint64_t every_group_bytes;  // A larger size goes to one group.
  uint64_t fine_bytes;         // Above this there are only the powers of two and their neighbors.
  uint64_t largest_bytes;
};

// By level.
constexpr auto kGrids = std::to_array<Grid>({
    {0, 0, 0, 1 << 20},
    {4, 1 << 16, 1 << 21, 1 << 24},
    {16, 1 << 20, 1 << 24, 1 << 26},
});

class Sweep {
 public:
  Sweep(const Campaign& campaign, plait_kind kind)
      : campaign_(campaign),
        grid_(kGrids.at(static_cast<int>(campaign.level))),
        space_(campaign, kind),
        random_(campaign.seed, kind),
        kind_(kind) {}

  std::vector<Draw> Build() {
    for (uint64_t octave = 1; octave <= grid_.largest_bytes; octave *= 2) {
      for (const int nudge : {-1, 0, 1}) {
        for (const int group : GroupsFor(octave)) Add(group, octave, nudge);
      }
      for (uint64_t step = 0; step < grid_.steps && octave < grid_.fine_bytes; ++step) {
        for (const int group : GroupsFor(octave)) {
          Add(group, octave + (step * octave + random_.Below(octave)) / grid_.steps, 0);
        }
      }
    }
    for (const uint64_t threshold : campaign_.thresholds) {
      for (const int group : GroupsFor(threshold)) AddThreshold(group, threshold);
    }
    random_.Shuffle(draws_);
    return draws_;
  }

 private:
  // The groups that get this size: all, or for a large size one that has peers and whose blocks
  // together are small enough. If there is no such group, the nearest.
  std::vector<int> GroupsFor(uint64_t bytes) {
    std::vector<int> groups(campaign_.groups.size());
    std::iota(groups.begin(), groups.end(), 0);
    if (bytes <= grid_.every_group_bytes) return groups;
    random_.Shuffle(groups);
    const uint64_t most_ranks = grid_.largest_bytes / 2 / bytes;
    return {std::ranges::min(groups, {}, [&](int group) {
      const uint64_t ranks = campaign_.groups[group];
      return ranks == 1 ? UINT64_MAX : std::max(ranks, most_ranks);
    })};
  }

  void AddThreshold(int group, uint64_t threshold) {
    const uint64_t ranks = campaign_.groups[group];
    for (const int nudge : {-1, 0, 1}) {
      Add(group, threshold, nudge);
      if (ranks == 1) continue;
      if (HasInputBlocks(kind_) || HasOutputBlocks(kind_)) {
        Add(group, threshold / ranks, nudge);
      } else if (threshold * ranks <= grid_.largest_bytes) {
        Add(group, threshold * ranks, nudge);
      }
    }
  }

  // `nudge` is in elements.
  void Add(int group, uint64_t bytes, int nudge) {
    Point point = AnyPoint();
    point[kGroup] = group;
    // A type that can hit the size exactly, and for a send a peer other than the rank itself.
    space_.Complete(point, random_, [&](const Point& each, int dimension) {
      if (dimension == kRoot && kind_ == PLAIT_SEND) return each[kRoot] == kLastRank ? 0 : 1;
      return dimension == kType && bytes % BytesOf(each[kType]) == 0 ? 1 : 0;
    });
    Draw& draw = draws_.emplace_back(space_.At(point, bytes, random_));
    draw.spec.count += nudge;
  }

  const Campaign& campaign_;
  const Grid& grid_;
  Space space_;
  Random random_;
  plait_kind kind_;
  std::vector<Draw> draws_;
};

}  // namespace

uint64_t LargestSweptBytes(Level level) {
  return kGrids.at(static_cast<int>(std::min(level, Level::kFull))).largest_bytes;
}

std::vector<Draw> DrawSweep(const Campaign& campaign, plait_kind kind) {
  return Sweep(campaign, kind).Build();
}

}  // namespace plait::conformance
