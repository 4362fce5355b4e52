#include "testing/conformance/data.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace plait::conformance {
namespace {

Bits AllOnes(plait_type type) { return UINT64_MAX >> (64 - 8 * BytesOf(type)); }

// The ends of the signed and the unsigned range, and what a narrower integer or a float would lose.
std::vector<Bits> SpecialIntegers(plait_type type) {
  const Bits ones = AllOnes(type);
  const Bits sign = ones / 2 + 1;
  std::vector<Bits> values{0, 1, 2, ones, ones - 1, sign, sign - 1, sign + 1};
  for (const int bit : {7, 8, 15, 16, 24, 31, 32, 53}) {
    if (Bits{1} << bit < sign) values.insert(values.end(), {Bits{1} << bit, (Bits{1} << bit) + 1});
  }
  return values;
}

std::vector<Bits> WithBothSigns(plait_type type, std::initializer_list<Bits> magnitudes) {
  std::vector<Bits> values;
  for (const Bits each : magnitudes) {
    values.insert(values.end(), {each, each | EncodeFloat(type, -0.0L)});
  }
  return values;
}

}  // namespace

TestData::TestData(const Spec& spec, int ranks)
    : spec_(spec), ranks_(ranks), key_(Scramble(data_seed, spec.salt)) {
  const plait_type type = spec.type;
  const bool product = spec.reduction == PLAIT_PRODUCT;
  if (!IsFloat(type)) {
    identity_ = product ? 1 : 0;
    specials_ = nans_ = subnormals_ = SpecialIntegers(type);
    return;
  }
  identity_ = EncodeFloat(type, product ? 1 : -0.0L);
  const Bits one = EncodeFloat(type, 1);
  const Bits infinity = EncodeFloat(type, INFINITY);
  const Bits least_normal = Bits{1} << std::countr_zero(infinity);
  // Quiet, signaling, and with every bit set.
  nans_ = WithBothSigns(type, {EncodeFloat(type, NAN), infinity + 1, AllOnes(type) / 2});
  subnormals_ = WithBothSigns(type, {1, least_normal / 2, least_normal - 1, least_normal + 1});
  // A backend may scale before or after it adds, so there the extremes have no one right result.
  specials_ = spec.scale || spec.reduction == PLAIT_AVERAGE
                  ? WithBothSigns(type, {0, one, one + 1, infinity})
                  : WithBothSigns(type, {0, one, one + 1, infinity, least_normal, infinity - 1});
  const bool compares = spec.reduction == PLAIT_MIN || spec.reduction == PLAIT_MAX;
  if (!compares) specials_.insert(specials_.end(), nans_.begin(), nans_.end());
}

ValueClass TestData::ClassAt(uint64_t index) const {
  constexpr std::array kShares{kExact,    kExact,   kExact, kExact,
                               kRounding, kSpecial, kNans,  kSubnormal};
  const ValueClass drawn = kShares[Scramble(~key_, index) % kShares.size()];
  return static_cast<ValueClass>((spec_.values & drawn) != 0 ? drawn
                                                             : spec_.values & -spec_.values);
}

// Across the ranks, pairs a value of `firsts` with a special value, or with another of `firsts`.
Bits TestData::PairedElement(const std::vector<Bits>& firsts, int rank, uint64_t index) const {
  const uint64_t seconds = specials_.size() + (firsts == specials_ ? 0 : firsts.size());
  const uint64_t pair = (index + (key_ >> 32)) % (firsts.size() * seconds);
  const uint64_t second = pair / firsts.size();
  const uint64_t place = Scramble(key_ + 1, index);
  const auto distance = static_cast<int>((rank + (place >> 32)) % ranks_);
  if (distance == 0) return firsts[pair % firsts.size()];
  const bool repeats_harmlessly =
      std::ranges::count(std::array{PLAIT_MIN, PLAIT_MAX, PLAIT_BIT_AND, PLAIT_BIT_OR},
                         spec_.reduction) != 0;
  if (!repeats_harmlessly && distance != 1 + static_cast<int>(place % (ranks_ - 1))) {
    return identity_;
  }
  return second < specials_.size() ? specials_[second] : firsts[second - specials_.size()];
}

Bits TestData::Element(int rank, uint64_t index) const {
  const ValueClass value_class = ClassAt(index);
  const uint64_t random = Scramble(Scramble(key_, rank), index);
  const bool reduces = Reduces(spec_.kind);
  if (value_class == kExact || value_class == kRounding) {
    // Data that is only moved may have any bits.
    if (!reduces && spec_.type != PLAIT_BOOL) return random & AllOnes(spec_.type);
    return MakeElement(spec_.type, spec_.reduction, rank, ranks_, value_class == kRounding, random);
  }
  const std::vector<Bits>& values = value_class == kSpecial ? specials_
                                    : value_class == kNans  ? nans_
                                                            : subnormals_;
  return reduces ? PairedElement(values, rank, index) : values[random % values.size()];
}

Expectation TestData::Reduced(uint64_t index) const {
  std::vector<Bits> elements(ranks_);
  for (int rank = 0; rank < ranks_; ++rank) elements[rank] = Element(rank, index);
  return Reduce(spec_.type, spec_.reduction, elements, spec_.scale.value_or(1),
                ClassAt(index) != kExact);
}

}  // namespace plait::conformance
