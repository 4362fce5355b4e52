// The algorithms' results, in simulation.
#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "core/algorithms/simulation.h"
#include "core/device/test_device.h"
#include "core/operation/traits.h"
#include "testing/conformance/exercise.h"
#include "testing/conformance/reference.h"

namespace plait::core {
namespace {

using conformance::Exercise;
using conformance::Spec;

constexpr Tuning kAllSmall{.small_bytes = 1 << 30, .piece_bytes = 1 << 30};
constexpr LinkModel kNoLatency{.latency_ns = 1, .bytes_per_us = 1};
constexpr Tuning kTinyPieces{.piece_bytes = 8, .check = true, .link = kNoLatency};
constexpr Tuning kSlowLink{.small_bytes = 16,
                           .piece_bytes = 64,
                           .check = true,
                           .tagged = true,
                           .link = {.latency_ns = 300'000, .bytes_per_us = 1}};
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
    for (const Tuning& tuning : {kAllSmall, kTinyPieces, kSlowLink, kDirect}) {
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

// Draws groups and calls from a seed.
class Drawn : public ::testing::Test {
 protected:
  uint64_t Below(uint64_t limit) { return random() % limit; }

  // Flat or on hosts, with or without tags.
  void DrawGroup() {
    size = 2 + static_cast<int>(Below(10));
    hosts.assign(Below(2) * size, 0);
    const uint64_t host_count = 1 + Below(4);
    for (int& host : hosts) host = static_cast<int>(Below(host_count));
    tuning = {.small_bytes = 64 * Below(3),
              .piece_bytes = uint64_t{16} << 4 * Below(4),
              .check = true,
              .tagged = Below(3) != 0};
    DrawLink();
  }
  void DrawLink() { tuning.link = {uint64_t{1} << Below(26), uint64_t{1} << Below(14)}; }
  // Some are too long to go behind the check's header.
  uint64_t DrawCount() {
    return Below(8) == 0 && tuning.piece_bytes > 256 ? 9000 : 1 + Below(2 << Below(9));
  }
  Spec DrawCall() {
    return {.kind = conformance::kCollectives[Below(std::size(conformance::kCollectives))],
            .count = DrawCount(),
            .type = PLAIT_INT32,
            .root = static_cast<int>(Below(size))};
  }
  std::string Group() const {
    return std::to_string(size) + " ranks, on hosts " + ::testing::PrintToString(hosts);
  }

  std::mt19937_64 random{1};  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  int size = 0;
  std::vector<int> hosts;
  Tuning tuning{};
};

TEST_F(Drawn, CallsAreRightOnAnyLink) {
  for (int turn = 0; turn < 300 && !HasFailure(); ++turn) {
    DrawGroup();
    if (turn % 50 == 0) tuning.link = {};  // The ranks measure it.
    SCOPED_TRACE(Group());
    ExpectRight(size, DrawCall(), tuning, hosts, false);
  }
}

// Every rank must find the mismatch by itself, and in the same words.
TEST_F(Drawn, DifferentCallsFailAlikeAndWriteNoOutput) {
  for (int turn = 0; turn < 500 && !HasFailure(); ++turn) {
    DrawGroup();
    Spec usual = DrawCall();
    if (turn % 2 == 0) usual.kind = PLAIT_ALLREDUCE;
    Spec odd = turn % 3 == 0 ? usual : DrawCall();
    if (turn % 5 == 0) odd.count = DrawCount();
    odd.type = PLAIT_UINT32;
    // One rank is odd, or else all of its host.
    const auto first_odd = static_cast<int>(Below(size));
    const bool whole_host =
        !hosts.empty() && std::ranges::count(hosts, hosts[0]) != size && Below(2) == 0;
    std::deque<Exercise> exercises;
    std::vector<plait_op> ops;
    std::vector<std::string> outputs;
    int named = -1;
    for (int rank = 0; rank < size; ++rank) {
      const bool is_odd = whole_host ? hosts[rank] == hosts[first_odd] : rank == first_odd;
      if (is_odd && named < 0) named = rank;
      ops.push_back(exercises.emplace_back(rank, size, is_odd ? odd : usual).op());
      if (is_odd && turn % 7 == 0) ops.back() = {sizeof(plait_op), PLAIT_BARRIER};
      outputs.push_back(exercises.back().OutputBytes());
    }
    SCOPED_TRACE(Group() + ": " + Describe(usual) + " against " + Describe(odd));
    const std::vector<std::string> outcomes = SimulateOutcomes(ops, tuning, hosts);
    EXPECT_NE(outcomes[0].find("rank " + std::to_string(named) + " called"), std::string::npos)
        << outcomes[0];
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_EQ(outcomes[rank], outcomes[0]) << "on rank " << rank;
      EXPECT_TRUE(exercises[rank].OutputBytes() == outputs[rank]) << "on rank " << rank;
    }
  }
}

TEST_F(Drawn, BitsDoNotDependOnTheLink) {
  for (int turn = 0; turn < 150 && !HasFailure(); ++turn) {
    DrawGroup();
    const plait_kind kind =
        std::array{PLAIT_ALLREDUCE, PLAIT_REDUCE_SCATTER, PLAIT_REDUCE}[turn % 3];
    // On both sides of the switch to the ring.
    tuning.piece_bytes = 16 << Below(3);
    const uint64_t count = 1 + Below(kind == PLAIT_REDUCE_SCATTER ? 300 : 2000);
    // Of many magnitudes, so that any other order of additions shows.
    std::vector<float> inputs(count * (2 * size));
    for (float& value : inputs) value = std::ldexp(static_cast<float>(Below(1 << 24)), Below(8));
    const auto run = [&] {
      DrawLink();
      std::vector<float> outputs(count * size);
      std::vector<plait_op> ops(size);
      for (int rank = 0; rank < size; ++rank) {
        ops[rank] = {sizeof(plait_op),       kind,  &inputs[rank * count],
                     &outputs[rank * count], count, PLAIT_FLOAT32};
      }
      Simulate(ops, tuning, hosts);
      return outputs;
    };
    const std::vector<float> first = run();
    for (int link = 0; link < 4; ++link) {
      EXPECT_TRUE(run() == first) << kKinds[kind].name << " of " << count << ", " << Group();
    }
  }
}

}  // namespace
}  // namespace plait::core
