#include "testing/conformance/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

namespace plait::conformance {
namespace {

struct Format {
  int bytes;
  bool is_signed;
  int fraction_bits;  // 0 unless it is floating-point.
};

// Indexed by plait_type.
constexpr auto kFormats = std::to_array<Format>({
    {1, false, 0},
    {1, false, 0},
    {1, true, 0},
    {1, false, 0},
    {2, true, 0},
    {2, false, 0},
    {4, true, 0},
    {4, false, 0},
    {8, true, 0},
    {8, false, 0},
    {2, true, 10},
    {2, true, 7},
    {4, true, 23},
    {8, true, 52},
});

int Width(plait_type type) { return 8 * kFormats.at(type).bytes; }
Bits Truncate(plait_type type, uint64_t value) {
  return value & (UINT64_MAX >> (64 - Width(type)));
}
int64_t SignExtend(plait_type type, Bits bits) {
  return static_cast<int64_t>(bits << (64 - Width(type))) >> (64 - Width(type));
}

struct FloatLayout {
  explicit FloatLayout(plait_type type)
      : fraction_bits(kFormats.at(type).fraction_bits),
        sign(Bits{1} << (Width(type) - 1)),
        infinity((sign - 1) >> fraction_bits << fraction_bits),
        least_exponent(1 - static_cast<int>(infinity >> fraction_bits) / 2) {}

  int fraction_bits;
  Bits sign;
  Bits infinity;
  int least_exponent;
};

Bits ReduceIntegers(plait_type type, plait_reduction reduction, std::span<const Bits> elements) {
  const bool is_signed = kFormats.at(type).is_signed;
  const auto less = [&](Bits a, Bits b) {
    return is_signed ? SignExtend(type, a) < SignExtend(type, b) : a < b;
  };
  const auto value = [&](Bits bits) { return type == PLAIT_BOOL ? std::min<Bits>(bits, 1) : bits; };
  Bits result = value(elements[0]);
  for (const Bits element : elements.subspan(1)) {
    const Bits next = value(element);
    if (reduction == PLAIT_SUM || reduction == PLAIT_AVERAGE) result += next;
    if (reduction == PLAIT_PRODUCT) result *= next;
    if (reduction == PLAIT_MIN) result = std::min(result, next, less);
    if (reduction == PLAIT_MAX) result = std::max(result, next, less);
    if (reduction == PLAIT_BIT_AND) result &= next;
    if (reduction == PLAIT_BIT_OR) result |= next;
    if (reduction == PLAIT_BIT_XOR) result ^= next;
    result = Truncate(type, value(result));
  }
  if (reduction != PLAIT_AVERAGE) return result;
  return is_signed ? Truncate(type, SignExtend(type, result) / std::ssize(elements))
                   : result / elements.size();
}

}  // namespace

std::vector<plait_type> AllTypes() {
  std::vector<plait_type> types;
  for (plait_type type = 0; type < std::ssize(kFormats); ++type) types.push_back(type);
  return types;
}

std::vector<plait_reduction> ReductionsFor(plait_type type) {
  std::vector<plait_reduction> reductions;
  if (type != PLAIT_BYTE) reductions = {PLAIT_SUM, PLAIT_PRODUCT, PLAIT_MIN, PLAIT_MAX};
  if (type != PLAIT_BYTE && type != PLAIT_BOOL) reductions.push_back(PLAIT_AVERAGE);
  if (IsFloat(type)) return reductions;
  for (const plait_reduction bitwise : {PLAIT_BIT_AND, PLAIT_BIT_OR, PLAIT_BIT_XOR}) {
    reductions.push_back(bitwise);
  }
  return reductions;
}

int BytesOf(plait_type type) { return kFormats.at(type).bytes; }
bool IsFloat(plait_type type) { return kFormats.at(type).fraction_bits != 0; }

long double UnitRoundoff(plait_type type) {
  return std::ldexp(1.0L, -kFormats.at(type).fraction_bits - 1);
}

Bits EncodeFloat(plait_type type, long double value) {
  const FloatLayout layout(type);
  const Bits sign = std::signbit(value) ? layout.sign : 0;
  if (std::isnan(value)) return layout.infinity | (Bits{1} << (layout.fraction_bits - 1));
  if (std::isinf(value) || value == 0) return sign | (value == 0 ? 0 : layout.infinity);
  const int exponent = std::max(std::ilogb(value), layout.least_exponent);
  if (exponent > 1 - layout.least_exponent) return sign | layout.infinity;
  // The leading 1, and any carry out of the fraction, add themselves to the exponent's field.
  const auto significand =
      static_cast<Bits>(std::llrint(std::ldexp(std::fabs(value), layout.fraction_bits - exponent)));
  return sign | ((static_cast<Bits>(exponent - layout.least_exponent) << layout.fraction_bits) +
                 significand);
}

long double DecodeFloat(plait_type type, Bits bits) {
  const FloatLayout layout(type);
  const Bits magnitude = bits & (layout.sign - 1);
  if (magnitude > layout.infinity) return NAN;
  const int steps = std::max(0, static_cast<int>(magnitude >> layout.fraction_bits) - 1);
  const auto significand =
      static_cast<long double>(magnitude - (static_cast<Bits>(steps) << layout.fraction_bits));
  const long double value =
      magnitude == layout.infinity
          ? INFINITY
          : std::ldexp(significand, layout.least_exponent + steps - layout.fraction_bits);
  return (bits & layout.sign) != 0 ? -value : value;
}

std::string Show(plait_type type, Bits bits) {
  std::ostringstream text;
  if (IsFloat(type)) {
    // Enough digits to tell any two values of the type apart.
    text.precision(2 + (kFormats.at(type).fraction_bits + 1) * 3 / 10);
    text << DecodeFloat(type, bits);
  } else if (kFormats.at(type).is_signed) {
    text << SignExtend(type, bits);
  } else {
    text << bits;
  }
  text << " (0x" << std::hex << bits << ")";
  return text.str();
}

uint64_t Scramble(uint64_t a, uint64_t b) {
  uint64_t x = a * 0xd6e8feb86659fd93 + b + 1;
  for (int round = 0; round < 2; ++round) x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
  return x ^ (x >> 32);
}

Bits MakeElement(plait_type type, plait_reduction reduction, int rank, int ranks, bool rounding,
                 uint64_t random) {
  const bool all_must_agree =
      reduction == PLAIT_PRODUCT || reduction == PLAIT_MIN || reduction == PLAIT_BIT_AND;
  // Skewed, so that the result is not nearly always the same.
  if (type == PLAIT_BOOL) return (random % (ranks + 1) == 0) != all_must_agree ? 1 : 0;
  if (!IsFloat(type)) {
    const uint64_t other = Scramble(random, 0);
    if (reduction == PLAIT_BIT_AND) return Truncate(type, random | other);
    if (reduction == PLAIT_BIT_OR) return Truncate(type, random & other);
    return Truncate(type, reduction == PLAIT_PRODUCT ? random | 1 : random);
  }
  const long double sign = (random & 1) != 0 ? -1 : 1;
  const long double fraction = std::ldexp(static_cast<long double>(random >> 11), -53);
  // Only the first ranks stray from 1, so that no product leaves float16's range.
  const int power = rank < 7 ? static_cast<int>((random >> 1) % 3) - 1 : 0;
  if (reduction == PLAIT_PRODUCT) {
    return EncodeFloat(type, std::ldexp(sign * (rounding ? 1 + fraction / ranks : 1), power));
  }
  if (rounding) return EncodeFloat(type, std::ldexp(sign * (1 + fraction), 3 * power));
  const long double largest = std::floor(1 / UnitRoundoff(type) / ranks);
  return EncodeFloat(type, sign * std::floor(fraction * (largest + 1)) + 0);
}

bool Expectation::Accepts(plait_type type, Bits actual) const {
  if (actual == bits || !IsFloat(type)) return actual == bits;
  const long double value = DecodeFloat(type, actual);
  if (std::isnan(exact)) return std::isnan(value);
  return (tolerance != 0 || either_zero) && std::fabs(value - exact) <= tolerance;
}

Expectation Reduce(plait_type type, plait_reduction reduction, std::span<const Bits> elements,
                   double scale, bool rounding) {
  if (!IsFloat(type)) return {ReduceIntegers(type, reduction, elements)};
  long double exact = DecodeFloat(type, elements[0]);
  long double magnitude = std::fabs(exact);
  const auto has = [&](Bits bits) { return std::ranges::count(elements, bits) != 0; };
  for (const Bits element : elements.subspan(1)) {
    const long double next = DecodeFloat(type, element);
    magnitude += std::fabs(next);
    if (reduction == PLAIT_SUM || reduction == PLAIT_AVERAGE) exact += next;
    if (reduction == PLAIT_PRODUCT) exact *= next;
    if (reduction == PLAIT_MIN && (next < exact || std::isnan(next))) exact = next;
    if (reduction == PLAIT_MAX && (next > exact || std::isnan(next))) exact = next;
  }
  const bool sums = reduction == PLAIT_SUM || reduction == PLAIT_AVERAGE;
  if (!sums) magnitude = std::fabs(exact);
  const auto ranks = static_cast<long double>(elements.size());
  const long double factor = reduction == PLAIT_AVERAGE ? scale / ranks : scale;
  exact = reduction == PLAIT_AVERAGE ? exact / ranks * scale : exact * scale;
  const bool scaled = scale != 1 || (reduction == PLAIT_AVERAGE && ranks > 1);
  const bool inexact = scaled || (rounding && (sums || reduction == PLAIT_PRODUCT));
  const bool compares = reduction == PLAIT_MIN || reduction == PLAIT_MAX;
  Expectation result{EncodeFloat(type, exact), static_cast<double>(exact), 0,
                     scaled || (compares && has(0) && has(FloatLayout(type).sign))};
  if (!inexact || !std::isfinite(result.exact)) return result;
  // (1 + u)^k - 1, with no cancellation.
  const long double roundoff = UnitRoundoff(type);
  long double bound = 0;
  for (size_t k = scaled ? elements.size() + 2 : elements.size() - 1; k > 0; --k) {
    bound += roundoff + bound * roundoff;
  }
  // Scaling may underflow at each step.
  const long double underflow =
      scaled ? (ranks + 2) * std::max(1.0, std::fabs(scale)) * DecodeFloat(type, 1) : 0;
  // With room for `exact` itself being rounded to a double.
  result.tolerance = static_cast<double>(bound * magnitude * std::fabs(factor) + underflow +
                                         std::fabs(exact) * 0x1p-53L);
  return result;
}

}  // namespace plait::conformance
