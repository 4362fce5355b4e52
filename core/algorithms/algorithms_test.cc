// The algorithms' results, in simulation.
#include <array>
#include <deque>
#include <vector>

#include <gtest/gtest.h>

#include "core/algorithms/simulation.h"
#include "core/device/test_device.h"
#include "core/operation/traits.h"
#include "testing/conformance/exercise.h"
#include "testing/conformance/reference.h"
#include "testing/harness/errors.h"

namespace plait::core {
namespace {

using conformance::Exercise;
using conformance::Spec;

constexpr Tuning kAllSmall{.small_bytes = 1 << 30, .piece_bytes = 1 << 30};
constexpr Tuning kTinyPieces{.small_bytes = 0, .piece_bytes = 8, .check = true};
constexpr Tuning kDirect{.piece_bytes = 1 << 30, .stage_bytes = 512, .fewest_rounds = true};

void ExpectRight(int size, const Spec& spec, const Tuning& tuning, std::span<const int> hosts,
                 bool on_device) {
  std::deque<Exercise> exercises;
  std::vector<plait_op> ops(size);
  for (int rank = 0; rank < size; ++rank) ops[rank] = exercises.emplace_back(rank, size, spec).op();
  on_device ? SimulateOnDevice(ops, tuning) : Simulate(ops, tuning, hosts);
  for (const Exercise& exercise : exercises) ASSERT_TRUE(exercise.Verify());
}

void ExpectAllRight(int size, std::span<const int> hosts = {}, bool on_device = false) {
  SCOPED_TRACE(std::to_string(size) + " ranks, on hosts " + ::testing::PrintToString(hosts));
  for (const plait_kind kind : conformance::kCollectives) {
    for (const Tuning& tuning : {kAllSmall, kTinyPieces, kDirect}) {
      for (const uint64_t count : {1, 21, 101}) {
        ExpectRight(size,
                    {.kind = kind,
                     .count = count,
                     .type = PLAIT_INT32,
                     .reduction = PLAIT_AVERAGE,
                     .root = static_cast<int>(count % size),
                     .in_place = count == 21 && kind != PLAIT_ALLTOALL && kind != PLAIT_ALLTOALLV,
                     .scattered = count > 1},
                    tuning, hosts, on_device);
        ExpectRight(size, {kind, count, PLAIT_FLOAT16, PLAIT_AVERAGE, size / 2}, tuning, hosts,
                    on_device);
        if (::testing::Test::HasFailure()) return;
      }
    }
  }
}

// Otherwise these tests, the kernels' and the suite would silently pass a new row over.
TEST(Traits, TheSuiteListsEveryCollectiveAndType) {
  for (plait_kind kind = 0; kind < std::ssize(kKinds); ++kind) {
    if (!kKinds[kind].collective() || kind == PLAIT_BARRIER) continue;
    EXPECT_EQ(std::ranges::count(conformance::kCollectives, kind), 1)
        << "add " << kKinds[kind].name << " to testing/conformance/spec.h";
  }
  // The two 8-bit floats have too few bits for the suite's patterns, and have tests of their own.
  EXPECT_EQ(conformance::AllTypes().size() + 2, kTypes.size()) << "see kFormats in reference.cc";
}

TEST(Algorithms, AreRightForAnyNumberOfRanks) {
  for (const int size : {1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 17, 33}) ExpectAllRight(size);
}

// The device's memory faults if an algorithm touches it in any other way than through its team.
TEST(Algorithms, AreAllRightOnADeviceToo) {
  for (const bool has_reductions : {true, false}) {
    TestDevice::has_reductions = has_reductions;
    for (const int size : {1, 2, 3, 4, 7}) ExpectAllRight(size, {}, true);
  }
}

TEST(Algorithms, AreRightForAnyPlacementOnHosts) {
  const std::vector<std::vector<int>> placements{
      {0, 0, 0},          {0, 1, 2},
      {0, 0, 1, 1},       {0, 1, 0, 1},
      {0, 1, 1, 2, 2, 2}, {2, 1, 2, 0, 1, 2},
      {0, 0, 0, 0, 0, 1}, {0, 1, 0, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4}};
  for (const std::vector<int>& hosts : placements) {
    ExpectAllRight(static_cast<int>(hosts.size()), hosts);
  }
}

TEST(Algorithms, NameARankThatDisagreesOnAnyHost) {
  const std::vector<int> hosts{0, 1, 1, 2, 2, 2};
  std::array<int, 2> data{};
  for (size_t odd = 0; odd < hosts.size(); ++odd) {
    std::vector<plait_op> ops(hosts.size(), Allreduce(data.data(), data.data(), 1));
    ops[odd].count = 2;
    EXPECT_TRUE(
        testing::FailsWith([&] { Simulate(ops, kTinyPieces, hosts); }, PLAIT_ERROR_MISMATCH,
                           {"rank " + std::to_string(odd) + " called allreduce #1 (2 int32"}));
  }
}

}  // namespace
}  // namespace plait::core
