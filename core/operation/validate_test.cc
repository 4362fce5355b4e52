#include "core/operation/validate.h"

#include <array>
#include <cmath>

#include "plait/plait.hpp"
#include "testing/harness/errors.h"

namespace plait::core {
namespace {

// As rank 1 of 3.
void Try(const plait_op& op) {
  plait_task task{};
  std::vector<uint64_t> layout;
  Validate(op, {.rank = 1, .size = 3, .capabilities = PLAIT_CAPABILITY_TAGGED}, task, layout);
}

::testing::AssertionResult Refused(const plait_op& op, const std::string& words) {
  return testing::FailsWith([&] { Try(op); }, PLAIT_ERROR_INVALID, {words});
}

std::array<float, 100> data;
constexpr std::array<uint64_t, 3> kCounts{2, 3, 4};

Op On(plait_kind kind, int input_at, int output_at, uint64_t count) {
  return Op(kind).Buffers(&data[input_at], &data[output_at], count);
}

TEST(Validate, AllowsOverlapOnlyExactlyInPlace) {
  Try(On(PLAIT_ALLREDUCE, 0, 10, 10));
  Try(On(PLAIT_ALLGATHER, 10, 0, 10));
  Try(On(PLAIT_REDUCE_SCATTER, 0, 10, 10));
  Try(On(PLAIT_ALLGATHERV, 2, 0, 3).OutputBlocks(kCounts.data()));
  EXPECT_TRUE(Refused(On(PLAIT_ALLREDUCE, 0, 9, 10), "overlap"));
  EXPECT_TRUE(Refused(On(PLAIT_ALLGATHER, 0, 0, 10), "overlap"));
  EXPECT_TRUE(Refused(On(PLAIT_REDUCE_SCATTER, 0, 29, 10), "overlap"));
  EXPECT_TRUE(Refused(On(PLAIT_ALLTOALL, 0, 0, 10), "use separate buffers"));
}

TEST(Validate, IgnoresTheRootsBufferElsewhere) {
  Try(Op(PLAIT_REDUCE).Buffers<float>(data.data(), nullptr, 4).Peer(0));
  Try(On(PLAIT_BROADCAST, 0, 1, 4).Peer(2));
  EXPECT_TRUE(
      Refused(Op(PLAIT_REDUCE).Buffers<float>(data.data(), nullptr, 4).Peer(1), "output is null"));
}

TEST(Validate, CatchesOverflowInEveryProduct) {
  EXPECT_TRUE(Refused(On(PLAIT_ALLREDUCE, 0, 0, uint64_t{1} << 62), "count 4611686018427387904"));
  EXPECT_TRUE(Refused(On(PLAIT_ALLGATHER, 0, 50, uint64_t{1} << 53), "overflows"));
  const std::array<uint64_t, 3> huge{0, 3, UINT64_MAX};
  EXPECT_TRUE(Refused(On(PLAIT_ALLGATHERV, 0, 50, 3).OutputBlocks(huge.data()), "overflows"));
  EXPECT_TRUE(
      Refused(On(PLAIT_ALLGATHERV, 0, 50, 3).OutputBlocks(kCounts.data(), huge.data()), "offset"));
}

TEST(Validate, ChecksVariableBlocks) {
  EXPECT_TRUE(Refused(On(PLAIT_ALLGATHERV, 0, 50, 2).OutputBlocks(kCounts.data()),
                      "count is 2 but output_counts[1] is 3"));
  const std::array<uint64_t, 3> crowded{0, 2, 4};
  EXPECT_TRUE(Refused(On(PLAIT_ALLGATHERV, 0, 50, 3).OutputBlocks(kCounts.data(), crowded.data()),
                      "ranks 1 and 2 overlap"));
  Try(On(PLAIT_REDUCE_SCATTERV, 0, 50, 3).InputBlocks(kCounts.data(), crowded.data()));
  EXPECT_TRUE(
      Refused(On(PLAIT_REDUCE_SCATTERV, 0, 2, 3).InputBlocks(kCounts.data(), crowded.data()),
              "rank 2 overlaps the output"));
}

TEST(Validate, RefusesFieldsThatWouldBeIgnored) {
  EXPECT_TRUE(Refused(On(PLAIT_ALLREDUCE, 0, 0, 1).Tag(1), "tag is set"));
  EXPECT_TRUE(Refused(On(PLAIT_ALLREDUCE, 0, 0, 1).Peer(1), "peer is set"));
  EXPECT_TRUE(Refused(On(PLAIT_BROADCAST, 0, 0, 1).Reduction(PLAIT_MAX), "reduction is set"));
  EXPECT_TRUE(Refused(On(PLAIT_ALLGATHER, 0, 50, 3).OutputBlocks(kCounts.data()), "output_counts"));
  Op on_stream = On(PLAIT_ALLREDUCE, 0, 0, 1);
  on_stream.stream = &on_stream;
  EXPECT_TRUE(Refused(on_stream, "provider"));
}

TEST(Validate, ChecksTypesReductionsAndScales) {
  EXPECT_TRUE(Refused(Op(0), "unknown kind 0"));
  EXPECT_TRUE(Refused(Op(PLAIT_ALLREDUCE).Buffers(nullptr, nullptr, 0, 99), "unknown type 99"));
  EXPECT_TRUE(Refused(On(PLAIT_ALLREDUCE, 0, 0, 1).Reduction(-1), "unknown reduction -1"));
  EXPECT_TRUE(Refused(Op(PLAIT_ALLREDUCE), "sum does not apply to byte"));
  EXPECT_TRUE(Refused(Allreduce<bool>(nullptr, nullptr, 0, PLAIT_AVERAGE),
                      "average does not apply to bool"));
  const double scale = INFINITY;
  Op scaled = On(PLAIT_ALLREDUCE, 0, 0, 1);
  scaled.scale = &scale;
  EXPECT_TRUE(Refused(scaled, "finite"));
  scaled.type = PLAIT_INT32;
  EXPECT_TRUE(Refused(scaled, "scale does not apply to int32"));
}

}  // namespace
}  // namespace plait::core
