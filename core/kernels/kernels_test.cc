#include "core/kernels/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <ranges>

#include <gtest/gtest.h>

#include "testing/conformance/reference.h"

namespace plait::core {
namespace {

using namespace plait::conformance;

// One element at a time, in the precision that the kernels promise.
template <typename Real>
Bits ScalarReduce(plait_type type, plait_reduction reduction, const std::vector<Bits>& elements,
                  uint32_t divisor, double scale) {
  auto result = static_cast<Real>(DecodeFloat(type, elements[0]));
  for (size_t i = 1; i < elements.size(); ++i) {
    const auto next = static_cast<Real>(DecodeFloat(type, elements[i]));
    if (reduction == PLAIT_SUM || reduction == PLAIT_AVERAGE) result += next;
    if (reduction == PLAIT_PRODUCT) result *= next;
    if (reduction == PLAIT_MIN && (next < result || std::isnan(next))) result = next;
    if (reduction == PLAIT_MAX && (next > result || std::isnan(next))) result = next;
  }
  return EncodeFloat(type, result / static_cast<Real>(divisor) * static_cast<Real>(scale));
}

struct Trial {
  plait_type type;
  plait_reduction reduction;
  std::vector<std::vector<Bits>> inputs;
  uint32_t outputs = 1;
  double scale = 1;

  uint32_t divisor() const { return reduction == PLAIT_AVERAGE ? inputs.size() : 1; }

  Bits Expected(size_t index) const {
    std::vector<Bits> elements;
    for (const std::vector<Bits>& input : inputs) elements.push_back(input[index]);
    if (!IsFloat(type)) return Reduce(type, reduction, elements, 1, false).bits;
    return (type == PLAIT_FLOAT64 ? ScalarReduce<double> : ScalarReduce<float>)(type, reduction,
                                                                                elements, divisor(),
                                                                                scale);
  }

  // Every buffer is misaligned, with a guard byte on each side. The last output is in place.
  ::testing::AssertionResult Run(const KernelSet& set) const {
    const size_t size = BytesOf(type);
    const size_t count = inputs[0].size();
    std::vector<std::string> buffers(inputs.size() + outputs - 1,
                                     std::string(count * size + 2, '#'));
    std::vector<void*> pointers;
    for (std::string& buffer : buffers) pointers.push_back(&buffer[1]);
    for (size_t input = 0; input < inputs.size(); ++input) {
      for (size_t i = 0; i < count; ++i) {
        std::memcpy(&buffers[input][1 + i * size], &inputs[input][i], size);
      }
    }
    set.find(type, reduction)(pointers.data(), inputs.size(), &pointers[inputs.size() - 1], outputs,
                              count, divisor(), scale);

    const std::string& result = buffers.back();
    if (result != buffers[inputs.size() - 1] || result.front() != '#' || result.back() != '#') {
      return ::testing::AssertionFailure() << "the outputs differ, or a guard was written";
    }
    for (size_t i = 0; i < count; ++i) {
      Bits actual = 0;
      std::memcpy(&actual, &result[1 + i * size], size);
      const Bits expected = Expected(i);
      const auto nan = [&](Bits bits) {
        return IsFloat(type) && std::isnan(DecodeFloat(type, bits));
      };
      if (actual == expected || (nan(actual) && nan(expected))) continue;
      return ::testing::AssertionFailure()
             << set.name << ", type " << type << ", reduction " << reduction << ", "
             << inputs.size() << " inputs: element " << i << " of " << count << " is "
             << Show(type, actual) << ", not " << Show(type, expected);
    }
    return ::testing::AssertionSuccess();
  }
};

class Kernels : public ::testing::TestWithParam<KernelSet> {};

TEST_P(Kernels, MatchTheScalarReference) {
  uint64_t draws = 0;
  for (const plait_type type : AllTypes()) {
    for (const plait_reduction reduction : ReductionsFor(type)) {
      for (const int inputs : {1, 2, 3, 7}) {
        for (const size_t count : {0, 1, 7, 31, 32, 33, 64, 65, 203}) {
          Trial trial{type,
                      reduction,
                      {},
                      static_cast<uint32_t>(1 + count % 3),
                      IsFloat(type) && count % 2 == 1 ? 0.3 : 1};
          for (int input = 0; input < inputs; ++input) {
            std::ranges::generate(trial.inputs.emplace_back(count), [&] {
              const uint64_t random = Scramble(0, ++draws);
              // Any bits at all: subnormals, NaNs, and bools that are neither 0 nor 1.
              if (random % 8 == 0) return random >> (64 - 8 * BytesOf(type));
              return MakeElement(type, reduction, input, inputs, true, random >> 3 | random << 61);
            });
          }
          ASSERT_TRUE(trial.Run(GetParam()));
        }
      }
    }
  }
}

// The nearest of all the type's finite values is the reference.
TEST_P(Kernels, AddEveryPairOfEightBitFloats) {
  for (const auto& [type, fraction_bits, largest] :
       {std::tuple(PLAIT_FLOAT8_E4M3, 3, 0x7e), std::tuple(PLAIT_FLOAT8_E5M2, 2, 0x7b)}) {
    std::vector<double> values;
    for (int code = 0; code <= largest; ++code) {
      const int exponent = code >> fraction_bits;
      const int digits = code % (1 << fraction_bits) + (exponent != 0 ? 1 << fraction_bits : 0);
      const int bias = (1 << (6 - fraction_bits)) - 1;
      values.push_back(std::ldexp(digits, std::max(exponent, 1) - bias - fraction_bits));
    }
    std::vector<uint8_t> firsts;
    std::vector<uint8_t> seconds;
    std::vector<uint8_t> expected;
    for (int first = 0; first <= largest; ++first) {
      for (int second = -largest; second <= largest; ++second) {
        const double sum = values[first] + std::copysign(values[std::abs(second)], second);
        const int nearest = std::ranges::min(std::views::iota(0, largest + 1), {}, [&](int code) {
          return std::pair(std::abs(values[code] - std::abs(sum)), code % 2);
        });
        firsts.push_back(first);
        seconds.push_back(std::abs(second) | (second < 0 ? 0x80 : 0));
        expected.push_back(nearest | (sum < 0 ? 0x80 : 0));
      }
    }
    const std::array<void*, 2> inputs{firsts.data(), seconds.data()};
    GetParam().find(type, PLAIT_SUM)(inputs.data(), 2, inputs.data(), 1, firsts.size(), 1, 1);
    EXPECT_EQ(firsts, expected);
  }
}

TEST_P(Kernels, HandleEverySixteenBitValue) {
  for (const plait_type type : {PLAIT_FLOAT16, PLAIT_BFLOAT16}) {
    Trial trial{type, PLAIT_SUM, {{}, {}}};
    for (Bits bits = 0; bits < 0x10000; ++bits) {
      trial.inputs[0].push_back(bits);
      // Of a similar size, so that the sum has to round.
      trial.inputs[1].push_back((bits + Scramble(1, bits) % 2048) % 0x10000);
    }
    for (const plait_reduction reduction : ReductionsFor(type)) {
      trial.reduction = reduction;
      ASSERT_TRUE(trial.Run(GetParam()));
    }
  }
}

TEST_P(Kernels, ExistOnlyWhereTheReductionApplies) {
  for (const plait_type type : AllTypes()) {
    for (plait_reduction reduction = PLAIT_SUM; reduction <= PLAIT_BIT_XOR; ++reduction) {
      EXPECT_EQ(GetParam().find(type, reduction) != nullptr,
                std::ranges::count(ReductionsFor(type), reduction) == 1);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Usable, Kernels, ::testing::ValuesIn(UsableKernelSets()),
                         [](const auto& info) { return info.param.name; });

TEST(Reference, KnowsTheFormats) {
  EXPECT_EQ(EncodeFloat(PLAIT_FLOAT16, 1), 0x3c00U);
  EXPECT_EQ(EncodeFloat(PLAIT_FLOAT16, 65504), 0x7bffU);
  EXPECT_EQ(EncodeFloat(PLAIT_FLOAT16, 65520), 0x7c00U);
  EXPECT_EQ(EncodeFloat(PLAIT_FLOAT16, 0x1p-24L), 1U);
  EXPECT_EQ(EncodeFloat(PLAIT_BFLOAT16, -3.140625), 0xc049U);
  EXPECT_EQ(EncodeFloat(PLAIT_FLOAT32, 0.1L), 0x3dcccccdU);
  EXPECT_EQ(DecodeFloat(PLAIT_FLOAT64, 0x3fb999999999999a), 0.1);
}

// With (a b) as a partial result, the order is the one pass's, and so must the bits be. A NaN's may
// differ, so the inputs have none, nor infinities: one bit of each exponent is clear.
TEST(WideKernels, RoundOnceAsOnePassDoes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const KernelSet& set : UsableKernelSets()) {
    for (const plait_type type :
         {PLAIT_FLOAT16, PLAIT_BFLOAT16, PLAIT_FLOAT8_E4M3, PLAIT_FLOAT8_E5M2}) {
      for (const plait_reduction reduction : {PLAIT_AVERAGE, PLAIT_PRODUCT}) {
        for (const size_t count : {1, 15, 16, 1003}) {
          const size_t bytes = count * plait_type_size(type);
          std::array<std::string, 3> data;
          for (std::string& each : data) {
            for (size_t i = 0; i < bytes; ++i) each += static_cast<char>(random() & 0xdf);
          }
          std::string expected(bytes + 1, '#');
          std::string result = expected;
          std::vector<float> partial(count);
          void* const output = expected.data();
          const std::array<const void*, 3> inputs{data[0].data(), data[1].data(), data[2].data()};
          set.find(type, reduction)(inputs.data(), 3, &output, 1, count, 3, 0.75);
          const ShmHost::WideKernel wide = set.find_wide(type, reduction);
          wide(inputs.data(), 2, 0, partial.data(), false, count, 1, 1);
          const std::array<const void*, 2> at_root{partial.data(), inputs[2]};
          wide(at_root.data(), 2, 1, result.data(), true, count, 3, 0.75);
          ASSERT_EQ(result, expected) << set.name << ", type " << type << ", " << count;
        }
      }
    }
  }
}

}  // namespace
}  // namespace plait::core
