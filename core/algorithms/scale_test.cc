// The algorithms' rounds and bytes against theory, in simulation, from 8 to 1,024 ranks.
#include <bit>

#include <gtest/gtest.h>

#include "core/algorithms/mismatch_check.h"
#include "core/algorithms/simulation.h"
#include "core/operation/traits.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

constexpr Tuning kSmall{.small_bytes = 1 << 30, .piece_bytes = 1 << 30};
// A block is one piece, and a whole buffer has a piece for each rank.
constexpr uint64_t kBlock = 8;
constexpr LinkModel kNoLatency{.latency_ns = 1, .bytes_per_us = 1};
constexpr Tuning kLarge{.piece_bytes = kBlock, .link = kNoLatency};
// A whole buffer is one piece.
constexpr Tuning kMiddle{.piece_bytes = 1 << 20, .link = kNoLatency};
constexpr LinkModel kSlowLink{.latency_ns = 1'000'000, .bytes_per_us = 1000};
constexpr int kRanksAHost = 4;

class Scale : public ::testing::TestWithParam<int> {
 protected:
  static int Depth(uint64_t count) { return std::bit_width(count - 1); }

  Cost Run(plait_kind kind, uint64_t bytes, const Tuning& tuning,
           std::span<const int> hosts = {}) const {
    const KindTraits& traits = kKinds[kind];
    const std::vector<uint8_t> input(bytes * (traits.input == Shape::kPerRank ? size : 1));
    const uint64_t output_bytes = bytes * (traits.output == Shape::kPerRank ? size : 1);
    std::vector<uint8_t> outputs(output_bytes * size);
    std::vector<plait_op> ops(size, {sizeof(plait_op), kind});
    for (uint64_t rank = 0; rank < size && kind != PLAIT_BARRIER; ++rank) {
      ops[rank] = {sizeof(plait_op), kind, input.data(), &outputs[rank * output_bytes], bytes,
                   PLAIT_UINT8};
    }
    return Simulate(ops, tuning, hosts);
  }

  // By one rank, in halving or its mirror image.
  static uint64_t MostMoved(uint64_t bytes, uint64_t ranks) {
    return std::has_single_bit(ranks) ? bytes - bytes / ranks : bytes * 127 / 100;
  }
  static Tuning Checked(Tuning tuning) {
    tuning.check = tuning.tagged = true;
    return tuning;
  }
  // Ranks are dealt to the hosts in turn, which is the worst case for a flat ring.
  std::vector<int> Hosts() const {
    std::vector<int> hosts(size);
    for (uint64_t rank = 0; rank < size; ++rank) hosts[rank] = static_cast<int>(rank % host_count);
    return hosts;
  }

  const uint64_t size = GetParam();
  const uint64_t host_count = size / kRanksAHost;
  const int depth = Depth(size);
};

TEST_P(Scale, SmallBuffersTakeLogarithmicRounds) {
  for (const plait_kind kind : {PLAIT_BARRIER, PLAIT_ALLREDUCE, PLAIT_REDUCE_SCATTER,
                                PLAIT_ALLGATHER, PLAIT_BROADCAST, PLAIT_REDUCE}) {
    EXPECT_EQ(Run(kind, 1, Checked(kSmall)).rounds, depth) << kKinds[kind].name;
    EXPECT_EQ(Run(kind, 1, Checked(kSmall), Hosts()).rounds, Depth(host_count))
        << kKinds[kind].name;
  }
  Tuning untagged = kSmall;
  untagged.check = true;
  EXPECT_EQ(Run(PLAIT_ALLREDUCE, 1, untagged).rounds, depth);
  EXPECT_EQ(Run(PLAIT_ALLTOALL, 1, kSmall).rounds, depth);
  // The root of a binomial tree has a child for each level.
  EXPECT_EQ(Run(PLAIT_BROADCAST, 1, kSmall).bytes_sent, depth);
  EXPECT_EQ(Run(PLAIT_SCATTER, 1, kSmall).bytes_sent, size - 1);
}

TEST_P(Scale, MiddleBuffersTakeLogarithmicRoundsAndTheFewestBytes) {
  const uint64_t whole = size * kBlock;
  const auto expect = [&](plait_kind kind, uint64_t bytes, int phases) {
    const Cost cost = Run(kind, bytes, kMiddle);
    EXPECT_EQ(cost.rounds, phases * depth) << kKinds[kind].name;
    EXPECT_LE(cost.bytes_sent, phases * MostMoved(whole, size)) << kKinds[kind].name;
  };
  expect(PLAIT_ALLREDUCE, whole, 2);
  expect(PLAIT_REDUCE_SCATTER, kBlock, 1);
  expect(PLAIT_ALLGATHER, kBlock, 1);
  expect(PLAIT_BROADCAST, whole, 2);
  // The check adds no round to a reduction.
  EXPECT_EQ(Run(PLAIT_ALLREDUCE, whole, Checked(kMiddle)).rounds, 2 * depth);
  EXPECT_LE(Run(PLAIT_ALLREDUCE, whole, Checked(kMiddle), Hosts()).rounds, 2 * Depth(host_count));
  EXPECT_EQ(Run(PLAIT_REDUCE_SCATTER, kBlock, Checked(kMiddle)).rounds, depth);
}

TEST_P(Scale, ASlowLinkGetsTheFewestRounds) {
  const Tuning slow = Checked({.piece_bytes = 4096, .link = kSlowLink});
  for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_BROADCAST, PLAIT_ALLGATHER}) {
    const uint64_t bytes = kind == PLAIT_ALLGATHER ? 40'000 / size : 40'000;
    EXPECT_EQ(Run(kind, bytes, slow).rounds, depth) << kKinds[kind].name;
    EXPECT_EQ(Run(kind, bytes, slow, Hosts()).rounds, Depth(host_count)) << kKinds[kind].name;
  }
}

TEST_P(Scale, LargeBuffersMoveTheFewestBytes) {
  // The ring is too slow to simulate with more.
  if (size <= 100) {
    const uint64_t block = kRingPieces * kBlock;
    const Cost ring = Run(PLAIT_ALLREDUCE, size * block, kLarge);
    EXPECT_EQ(ring.bytes_sent, 2 * (size - 1) * block);
    EXPECT_EQ(ring.rounds, (kRingPieces + 1) * (size - 1));
  }
  for (const plait_kind kind : {PLAIT_ALLTOALL, PLAIT_SCATTER}) {
    const Cost cost = Run(kind, kBlock, kLarge);
    EXPECT_EQ(cost.bytes_sent, (size - 1) * kBlock) << kKinds[kind].name;
    EXPECT_LE(cost.rounds, size - 1) << kKinds[kind].name;
  }
  for (const plait_kind kind : {PLAIT_BROADCAST, PLAIT_REDUCE}) {
    const Cost cost = Run(kind, (size + 1) * kBlock, kLarge);
    EXPECT_EQ(cost.bytes_sent, (size + 1) * kBlock) << kKinds[kind].name;
    EXPECT_EQ(cost.rounds, size + 2) << kKinds[kind].name;
  }
  EXPECT_EQ(Run(PLAIT_GATHER, kBlock, kLarge).bytes_sent, kBlock);
}

TEST_P(Scale, TwoLevelsCostWhatTheHostsAloneWould) {
  const uint64_t whole = size * kBlock;
  const uint64_t elsewhere = whole - whole / host_count;
  const auto into_host = [&](plait_kind kind, uint64_t bytes) {
    return Run(kind, bytes, kMiddle, Hosts()).bytes_into_host;
  };
  EXPECT_LE(into_host(PLAIT_ALLREDUCE, whole), 2 * MostMoved(whole, host_count));
  EXPECT_EQ(into_host(PLAIT_BROADCAST, whole), whole);
  EXPECT_EQ(into_host(PLAIT_ALLGATHER, kBlock), elsewhere);
  EXPECT_LE(into_host(PLAIT_REDUCE_SCATTER, kBlock), MostMoved(whole, host_count));
  EXPECT_EQ(into_host(PLAIT_ALLTOALL, kBlock), kRanksAHost * elsewhere);
}

class Scratch : public Scale {};

TEST_P(Scratch, DoesNotGrowWithTheBuffer) {
  for (const LinkModel link : {kNoLatency, kSlowLink}) {
    const Tuning tuning = Checked({.piece_bytes = 256, .link = link});
    for (const plait_kind kind :
         {PLAIT_ALLREDUCE, PLAIT_REDUCE_SCATTER, PLAIT_ALLGATHER, PLAIT_BROADCAST, PLAIT_REDUCE}) {
      for (const uint64_t bytes : {3000, 20'000, 200'000}) {
        for (const std::vector<int>& hosts : {std::vector<int>(), Hosts()}) {
          const uint64_t of_check = 3 * (sizeof(MismatchCheck::Header) + kTaggedCheckPayload);
          EXPECT_LE(Run(kind, bytes, tuning, hosts).scratch_bytes,
                    of_check + 5 * kMaxChunkPieces * tuning.piece_bytes)
              << kKinds[kind].name << " of " << bytes;
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Ranks, Scratch, ::testing::Values(12),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Ranks, Scale, ::testing::Values(8, 12, 64, 100, 256, 1024),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace plait::core
