#include <cmath>
#include <limits>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

constexpr std::array kFloats{PLAIT_FLOAT16, PLAIT_BFLOAT16, PLAIT_FLOAT32, PLAIT_FLOAT64};

// That an allreduce of one element, which is `value` on this rank, gives `expected`.
template <typename T>
::testing::AssertionResult ReducesTo(const Group& group, T value, plait_reduction reduction,
                                     std::type_identity_t<T> expected,
                                     plait_type type = TypeOf<T>()) {
  const Values<T> input({value});
  const Values<T> output({T{}});
  group.Run(Placed(Op(PLAIT_ALLREDUCE))
                .Buffers(input.data(), output.data(), 1, type)
                .Reduction(reduction));
  const T result = output.Read()[0];
  if (result == expected) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "after " << Describe({PLAIT_ALLREDUCE, 1, type, reduction}) << ", the result is "
         << +result << " but should be " << +expected;
}

std::string RunForBytes(const Group& group, const Spec& spec) {
  const Exercise exercise(group, spec);
  group.Run(exercise.op());
  EXPECT_TRUE(exercise.Verify());
  return exercise.OutputBytes();
}

::testing::AssertionResult SameBits(const std::string& left, const std::string& right,
                                    plait_type type) {
  const size_t at = std::ranges::mismatch(left, right).in1 - left.begin();
  if (left == right) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "element " << at / BytesOf(type) << " has other bits";
}

// Enough elements for every pair of the values, in one piece and in many.
void ReduceEveryPair(Rank& rank, bool floats, ValueClass values) {
  for (const plait_type type : AllTypes()) {
    if (IsFloat(type) != floats) continue;
    for (const plait_reduction reduction : ReductionsFor(type)) {
      for (const uint64_t count : {1000, 40009}) {
        ASSERT_TRUE(
            Works(rank.world(),
                  {.count = count, .type = type, .reduction = reduction, .values = values}));
      }
    }
  }
}

CONFORMANCE_TEST(NUM_1, EveryTypeMoves) {
  for (const plait_type type : AllTypes()) {
    for (const plait_kind kind : kCollectives) {
      if (std::ranges::count(kReducing, kind) != 0) continue;
      ASSERT_TRUE(Works(rank.world(), {.kind = kind, .count = 67, .type = type}));
    }
    ASSERT_TRUE(Works(rank.world(), {.kind = PLAIT_ALLGATHER, .count = 40009, .type = type}));
  }
}

CONFORMANCE_TEST(NUM_2, EveryTypeAndReduction) {
  for (const plait_type type : AllTypes()) {
    for (const plait_reduction reduction : ReductionsFor(type)) {
      for (const plait_kind kind : kReducing) {
        ASSERT_TRUE(Works(rank.world(), {kind, 67, type, reduction, rank.size() - 1}));
      }
      ASSERT_TRUE(Works(rank.world(), {PLAIT_ALLREDUCE, 20011, type, reduction}));
    }
  }
}

CONFORMANCE_TEST(NUM_3, BoolIsLogical) {
  // Any nonzero byte is true, and these share no bit.
  const uint8_t truth = 2 << (rank.number() % 7);
  const uint8_t only_first = rank.number() == 0 ? truth : 0;
  const auto gives = [&](uint8_t value, plait_reduction reduction, bool expected) {
    return ReducesTo(rank.world(), value, reduction, expected ? 1 : 0, PLAIT_BOOL);
  };
  constexpr const char* kAllTrue = "where every rank gives a nonzero byte other than 1";
  constexpr const char* kOneTrue = "where only rank 0 gives a nonzero byte";
  for (const plait_reduction any : {PLAIT_SUM, PLAIT_MAX, PLAIT_BIT_OR}) {
    EXPECT_TRUE(gives(truth, any, true)) << kAllTrue;
    EXPECT_TRUE(gives(only_first, any, true)) << kOneTrue;
  }
  for (const plait_reduction all : {PLAIT_PRODUCT, PLAIT_MIN, PLAIT_BIT_AND}) {
    EXPECT_TRUE(gives(truth, all, true)) << kAllTrue;
    EXPECT_TRUE(gives(only_first, all, rank.size() == 1)) << kOneTrue;
  }
  EXPECT_TRUE(gives(truth, PLAIT_BIT_XOR, rank.size() % 2 == 1)) << kAllTrue;
}

CONFORMANCE_TEST(NUM_4, IntegersWrapAndAverageTowardZero, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const bool contributes = rank.number() < 2;
  const bool first = rank.number() == 0;
  EXPECT_TRUE(ReducesTo<int8_t>(world, contributes ? 100 : 0, PLAIT_SUM, -56))
      << "where two ranks give 100, and any others 0";
  EXPECT_TRUE(ReducesTo<int8_t>(world, contributes ? 100 : 0, PLAIT_AVERAGE, -56 / rank.size()))
      << "where two ranks give 100, and any others 0";
  EXPECT_TRUE(ReducesTo<int64_t>(world, contributes ? INT64_MAX : 0, PLAIT_SUM, -2))
      << "where two ranks give the largest value, and any others 0";
  EXPECT_TRUE(ReducesTo<int32_t>(world, first ? 1 - 2 * rank.size() : 0, PLAIT_AVERAGE, -1))
      << "where the sum is " << 1 - 2 * rank.size();
  EXPECT_TRUE(
      ReducesTo<uint64_t>(world, first ? UINT64_MAX : 0, PLAIT_AVERAGE, UINT64_MAX / rank.size()))
      << "where the sum is the largest value";
}

CONFORMANCE_TEST(NUM_2, ExtremeIntegers, .most_ranks = 3) {
  ReduceEveryPair(rank, false, kSpecial);
}

CONFORMANCE_TEST(NUM_5, NanWinsMinAndMax, .needs = PLAIT_CAPABILITY_NAN_WINS) {
  for (const plait_type type : kFloats) {
    for (const plait_reduction reduction : {PLAIT_MIN, PLAIT_MAX}) {
      for (const uint64_t count : {67, 20011}) {
        ASSERT_TRUE(Works(
            rank.world(),
            {.count = count, .type = type, .reduction = reduction, .values = kExact | kNans}));
      }
    }
  }
}

CONFORMANCE_TEST(NUM_6, ScaleMultipliesTheResult) {
  for (const plait_type type : kFloats) {
    for (const plait_kind kind : kReducing) {
      ASSERT_TRUE(Works(rank.world(), {.kind = kind, .count = 67, .type = type, .scale = -0.375}));
    }
    ASSERT_TRUE(Works(rank.world(),
                      {.count = 20011, .type = type, .reduction = PLAIT_AVERAGE, .scale = 3}));
    for (const double scale : {0.0, 0.1}) {
      ASSERT_TRUE(Works(rank.world(), {.type = type, .scale = scale}));
    }
  }
}

CONFORMANCE_TEST(NUM_7, SameBitsOnEveryRankWithinTheBound) {
  uint64_t turn = 0;
  for (const plait_type type : kFloats) {
    for (const plait_reduction reduction : {PLAIT_SUM, PLAIT_PRODUCT, PLAIT_AVERAGE}) {
      for (const uint64_t count : {67, 20011}) {
        const std::string own = RunForBytes(
            rank.world(),
            {.count = count, .type = type, .reduction = reduction, .values = kRounding});
        const std::string word = "bits " + std::to_string(++turn);
        if (rank.number() == 0) rank.SetKey(word, own);
        ASSERT_TRUE(SameBits(own, rank.WaitForKey(word), type))
            << "after " << Describe({PLAIT_ALLREDUCE, count, type, reduction})
            << ", the result differs from that of rank 0";
      }
    }
  }
}

CONFORMANCE_TEST(NUM_8, BitsRepeat, .needs = PLAIT_CAPABILITY_REPRODUCIBLE) {
  const Group other = Group::Create(rank.config());
  for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_REDUCE_SCATTER}) {
    for (const uint64_t count : {67, 50021}) {
      Spec spec{.kind = kind, .count = count, .values = kRounding};
      const std::string first = RunForBytes(rank.world(), spec);
      for (const Memory memory : {Memory::kPlain, Memory::kShared, Memory::kMixed}) {
        spec.memory = memory;
        spec.skew = (spec.skew + 4 * (1 + rank.number())) % 64;
        ASSERT_TRUE(SameBits(RunForBytes(other, spec), first, spec.type))
            << "after " << Describe(spec)
            << ", the result differs from that of the same inputs in another group";
      }
    }
  }
}

// With two ranks there is one addition, so only one answer is right.
CONFORMANCE_TEST(NUM_9, SixteenBitFloatsRoundToNearestEven, .fewest_ranks = 2, .most_ranks = 2) {
  for (const plait_type type : {PLAIT_FLOAT16, PLAIT_BFLOAT16}) {
    const long double half_step = UnitRoundoff(type);
    std::array<std::vector<uint16_t>, 2> parts;
    std::vector<uint16_t> expected;
    for (int steps = 0; steps < 100; ++steps) {
      for (const long double nudge : {0.5L, 1.0L, 1.5L}) {
        parts[0].push_back(EncodeFloat(type, 1 + 2 * half_step * steps));
        parts[1].push_back(EncodeFloat(type, nudge * half_step));
        expected.push_back(parts[0].back() + (nudge > 1 || (nudge == 1 && steps % 2 == 1) ? 1 : 0));
      }
    }
    const Values data(parts[rank.number()]);
    rank.world().Run(
        Placed(Op(PLAIT_ALLREDUCE)).Buffers(data.data(), data.data(), expected.size(), type));
    const std::vector<uint16_t> sums = data.Read();
    for (size_t i = 0; i < sums.size(); ++i) {
      ASSERT_TRUE(sums[i] == expected[i])
          << "in a sum of " << plait_name_format(PLAIT_TYPES, type) << ", "
          << Show(type, parts[0][i]) << " + " << Show(type, parts[1][i]) << " gives "
          << Show(type, sums[i]) << " but should round to " << Show(type, expected[i]);
    }
  }
}

CONFORMANCE_TEST(NUM_10, Float16AverageSurvivesALargeSum, .fewest_ranks = 2) {
  constexpr uint64_t kCount = 30000;
  const Values input(
      std::vector<uint16_t>(kCount * rank.size(), EncodeFloat(PLAIT_FLOAT16, 40000)));
  for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_REDUCE_SCATTER}) {
    for (const uint64_t count : {uint64_t{1}, kCount}) {
      const Values output{std::vector<uint16_t>(count)};
      rank.world().Run(Placed(Op(kind))
                           .Buffers(input.data(), output.data(), count, PLAIT_FLOAT16)
                           .Reduction(PLAIT_AVERAGE));
      if (kind == PLAIT_REDUCE && rank.number() != 0) continue;
      EXPECT_NEAR(DecodeFloat(PLAIT_FLOAT16, output.Read().back()), 40000, 20 * (rank.size() + 2))
          << "after " << Describe({kind, count, PLAIT_FLOAT16, PLAIT_AVERAGE})
          << ", where every rank gives 40000, the result is wrong";
    }
  }
}

CONFORMANCE_TEST(NUM_11, SubnormalsAreKept, .needs = PLAIT_CAPABILITY_SUBNORMALS, .most_ranks = 3) {
  ReduceEveryPair(rank, true, kSubnormal);
}

CONFORMANCE_TEST(NUM_12, SpecialFloats, .most_ranks = 3) { ReduceEveryPair(rank, true, kSpecial); }

// Ranks 0 and 1 give the two operands, and any others leave the result alone.
CONFORMANCE_TEST(NUM_13, EightBitFloatsRoundAndSaturate, .fewest_ranks = 2, .most_ranks = 3) {
  struct Case {
    plait_reduction reduction;
    std::array<uint8_t, 3> e4m3;  // Two operands and the result.
    std::array<uint8_t, 3> e5m2;
    const char* what;
  };
  constexpr auto kCases = std::to_array<Case>({
      {PLAIT_SUM, {0x38, 0x40, 0x44}, {0x3c, 0x40, 0x42}, "1 + 2"},
      {PLAIT_SUM, {0x38, 0x18, 0x38}, {0x3c, 0x30, 0x3c}, "a tie, which rounds down to even"},
      {PLAIT_SUM, {0x39, 0x18, 0x3a}, {0x3d, 0x30, 0x3e}, "a tie, which rounds up to even"},
      {PLAIT_SUM, {0x7e, 0x7e, 0x7e}, {0x7b, 0x7b, 0x7b}, "twice the largest value"},
      {PLAIT_PRODUCT, {0x44, 0xc0, 0xcc}, {0x42, 0xc0, 0xc6}, "3 * -2"},
      {PLAIT_MIN, {0x38, 0xc0, 0xc0}, {0x3c, 0xc0, 0xc0}, "the least of 1 and -2"},
      {PLAIT_MAX, {0x38, 0xc0, 0x38}, {0x3c, 0xc0, 0x3c}, "the greatest of 1 and -2"},
  });
  for (const Case& each : kCases) {
    for (const plait_type type : {PLAIT_FLOAT8_E4M3, PLAIT_FLOAT8_E5M2}) {
      const auto& codes = type == PLAIT_FLOAT8_E4M3 ? each.e4m3 : each.e5m2;
      const uint8_t one = type == PLAIT_FLOAT8_E4M3 ? 0x38 : 0x3c;
      const uint8_t neutral = each.reduction == PLAIT_SUM ? 0 : one;
      EXPECT_TRUE(ReducesTo(rank.world(), rank.number() < 2 ? codes[rank.number()] : neutral,
                            each.reduction, codes[2], type))
          << "as the bits of " << each.what;
    }
  }
}

}  // namespace
}  // namespace plait::conformance
