// The algorithms' rounds and bytes against theory, in simulation, from 8 to 1,024 ranks.
#include <bit>

#include <gtest/gtest.h>

#include "core/algorithms/simulation.h"
#include "core/operation/traits.h"

namespace plait::core {
namespace {

constexpr Tuning kSmall{.small_bytes = 1 << 30, .piece_bytes = 1 << 30};
// A block is one piece, and a whole buffer has a piece for each rank.
constexpr uint64_t kBlock = 8;
constexpr Tuning kLarge{.small_bytes = 0, .piece_bytes = kBlock};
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

  const uint64_t size = GetParam();
  const int depth = Depth(size);
};

TEST_P(Scale, SmallBuffersTakeLogarithmicRounds) {
  for (const plait_kind kind :
       {PLAIT_BARRIER, PLAIT_ALLREDUCE, PLAIT_REDUCE_SCATTER, PLAIT_ALLGATHER, PLAIT_ALLTOALL}) {
    // Ranks beyond a power of two cost a reduction a round at each end.
    const int extra = !std::has_single_bit(size) && kKinds[kind].reduces ? 1 : 0;
    EXPECT_EQ(Run(kind, 1, kSmall).rounds, depth + extra) << kKinds[kind].name;
  }
  // The root of a binomial tree has a child for each level.
  EXPECT_EQ(Run(PLAIT_BROADCAST, 1, kSmall).bytes_sent, depth);
  EXPECT_EQ(Run(PLAIT_SCATTER, 1, kSmall).bytes_sent, size - 1);
  EXPECT_EQ(Run(PLAIT_ALLGATHER, 1, kSmall).bytes_sent, size - 1);
  Tuning checked = kSmall;
  checked.check = true;
  EXPECT_EQ(Run(PLAIT_ALLGATHER, 1, checked).rounds, 2 * depth);
}

TEST_P(Scale, LargeBuffersMoveTheFewestBytes) {
  const Cost allreduce = Run(PLAIT_ALLREDUCE, size * kBlock, kLarge);
  EXPECT_EQ(allreduce.bytes_sent, 2 * (size - 1) * kBlock);
  EXPECT_EQ(allreduce.rounds, 2 * (size - 1));
  for (const plait_kind kind :
       {PLAIT_REDUCE_SCATTER, PLAIT_ALLGATHER, PLAIT_ALLTOALL, PLAIT_SCATTER}) {
    const Cost cost = Run(kind, kBlock, kLarge);
    EXPECT_EQ(cost.bytes_sent, (size - 1) * kBlock) << kKinds[kind].name;
    EXPECT_LE(cost.rounds, size - 1) << kKinds[kind].name;
  }
  for (const plait_kind kind : {PLAIT_BROADCAST, PLAIT_REDUCE}) {
    const Cost cost = Run(kind, size * kBlock, kLarge);
    EXPECT_EQ(cost.bytes_sent, size * kBlock) << kKinds[kind].name;
    EXPECT_EQ(cost.rounds, size + 1) << kKinds[kind].name;
  }
  EXPECT_EQ(Run(PLAIT_GATHER, kBlock, kLarge).bytes_sent, kBlock);
}

// Ranks are dealt to the hosts in turn, which is the worst case for a flat ring.
TEST_P(Scale, TwoLevelsCostWhatTheHostsAloneWould) {
  const uint64_t host_count = size / kRanksAHost;
  std::vector<int> hosts(size);
  for (uint64_t rank = 0; rank < size; ++rank) hosts[rank] = static_cast<int>(rank % host_count);
  const int extra = std::has_single_bit(host_count) ? 0 : 1;
  EXPECT_EQ(Run(PLAIT_BARRIER, 0, kSmall, hosts).rounds, Depth(host_count));
  EXPECT_EQ(Run(PLAIT_ALLREDUCE, 1, kSmall, hosts).rounds, Depth(host_count) + extra);
  EXPECT_EQ(Run(PLAIT_ALLGATHER, 1, kSmall, hosts).rounds, Depth(host_count));

  const uint64_t whole = size * kBlock;
  const uint64_t elsewhere = whole - whole / host_count;
  const auto into_host = [&](plait_kind kind, uint64_t bytes) {
    return Run(kind, bytes, kLarge, hosts).bytes_into_host;
  };
  EXPECT_EQ(into_host(PLAIT_ALLREDUCE, whole), 2 * elsewhere);
  EXPECT_EQ(into_host(PLAIT_BROADCAST, whole), whole);
  EXPECT_EQ(into_host(PLAIT_ALLGATHER, kBlock), elsewhere);
  EXPECT_EQ(into_host(PLAIT_REDUCE_SCATTER, kBlock), elsewhere);
  EXPECT_EQ(into_host(PLAIT_ALLTOALL, kBlock), kRanksAHost * elsewhere);
}

INSTANTIATE_TEST_SUITE_P(Ranks, Scale, ::testing::Values(8, 12, 64, 100, 256, 1024),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace plait::core
