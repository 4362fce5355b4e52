// What the cases share.
#pragma once

#include <numeric>
#include <string>
#include <vector>

#include "testing/conformance/exercise.h"
#include "testing/conformance/suite.h"

namespace plait::conformance {

constexpr uint64_t kTagged = PLAIT_CAPABILITY_TAGGED;

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;

constexpr auto kSmallAndLarge = std::to_array<uint64_t>({5, 70001});

inline std::string Named(int rank) { return "rank " + std::to_string(rank); }

inline std::vector<int32_t> Range(int first, int end) {
  std::vector<int32_t> ranks(end - first);
  std::iota(ranks.begin(), ranks.end(), first);
  return ranks;
}

// That collectives, sends and receives work, and that they number the ranks within the group.
inline ::testing::AssertionResult IsUsable(const Group& group) {
  for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_ALLGATHER, PLAIT_BROADCAST}) {
    if (auto result = Works(group, {.kind = kind, .root = group.size() - 1}); !result) {
      return result;
    }
  }
  return PassesAround(group, 100);
}

}  // namespace plait::conformance
