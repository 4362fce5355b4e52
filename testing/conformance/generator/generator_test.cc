#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <set>

#include <gtest/gtest.h>

#include "testing/conformance/data.h"
#include "testing/conformance/generator/covering.h"
#include "testing/conformance/generator/shrink.h"
#include "testing/conformance/generator/spec_text.h"
#include "testing/conformance/generator/sweep.h"
#include "tools/support/arguments.h"

namespace plait::conformance {
namespace {

Campaign Quick(uint64_t seed) {
  return {Level::kQuick, seed, UINT64_MAX, false, {1, 2, 3, 4, 5, 6, 7, 8}, {}};
}

uint64_t BlockBytes(const Spec& spec) { return spec.count * BytesOf(spec.type); }

// Read from the call itself, and not from the generator's own dimensions: the kind, type,
// reduction, root, whether in place, alignment, memory and group size. -1 does not apply.
using Features = std::array<int, 8>;

Features FeaturesOf(const Spec& spec, int ranks) {
  const int alignment = spec.skew == 0 ? 0 : spec.skew % 2 == 0 ? 1 : 2;
  const int root = spec.root == 0 ? 0 : spec.root == ranks - 1 ? 2 : 1;
  return {spec.kind,
          spec.type,
          Reduces(spec.kind) ? spec.reduction : -1,
          TakesRoot(spec.kind) ? root : -1,
          spec.in_place ? 1 : 0,
          alignment,
          static_cast<int>(spec.memory),
          ranks};
}

using Pairs = std::set<std::array<int, 4>>;

void AddPairs(const Features& features, Pairs& pairs) {
  for (int a = 0; a < std::ssize(features); ++a) {
    for (int b = 0; b < a; ++b) {
      // A group of one shows nothing but its size.
      const bool counts = features.back() > 1 || a + 1 == std::ssize(features);
      if (counts && features[a] >= 0 && features[b] >= 0) {
        pairs.insert({a, features[a], b, features[b]});
      }
    }
  }
}

// From so many random legal calls that none is missed.
Pairs LegalPairs() {
  Pairs pairs;
  Random random(0, 0);
  for (int call = 0; call < 40000; ++call) {
    const auto ranks = static_cast<int>(1 + random.Below(8));
    Spec spec{.kind = call % 14 == 0 ? PLAIT_SEND : random.OneOf(kCollectives),
              .type = random.OneOf(AllTypes()),
              .root = static_cast<int>(random.Below(ranks)),
              .memory = static_cast<Memory>(random.Below(5)),
              .skew = random.OneOf(std::array{0, 8, 1})};
    spec.reduction = random.OneOf(ReductionsFor(spec.type));
    spec.in_place = HasInPlaceForm(spec.kind) && random.Below(2) == 0;
    AddPairs(FeaturesOf(spec, ranks), pairs);
  }
  return pairs;
}

TEST(Combinations, CoverEveryPairInEverySizeClass) {
  const Pairs legal = LegalPairs();
  for (const uint64_t seed : {1, 2, 3}) {
    const Campaign campaign = Quick(seed);
    std::map<int, Pairs> by_class;
    for (const Draw& draw : DrawCombinations(campaign)) {
      const int size_class = std::max<int>(std::bit_width(BlockBytes(draw.spec)) - 2, 0) / 3;
      AddPairs(FeaturesOf(draw.spec, campaign.groups[draw.group]), by_class[size_class]);
    }
    EXPECT_EQ(by_class.size(), 8U);
    for (const auto& [size_class, pairs] : by_class) {
      for (const auto& pair : legal) {
        ASSERT_TRUE(pairs.contains(pair)) << "seed " << seed << ", class " << size_class
                                          << " lacks " << ::testing::PrintToString(pair);
      }
    }
  }
}

TEST(Combinations, AreLegalAndFollowTheSeed) {
  const auto texts = [](uint64_t seed) {
    Campaign campaign = Quick(seed);
    campaign.level = Level::kSmoke;
    std::vector<std::string> all;
    for (const Draw& draw : DrawCombinations(campaign)) {
      EXPECT_LT(draw.spec.root, campaign.groups[draw.group]);
      EXPECT_EQ(ParseSpec(all.emplace_back(FormatSpec(draw.spec))), draw.spec) << all.back();
    }
    return all;
  };
  EXPECT_EQ(texts(1), texts(1));
  EXPECT_NE(texts(1), texts(2));
}

TEST(Combinations, ReduceOnlyTheValuesThatTheBackendPromises) {
  const Campaign campaign{Level::kSmoke, 1, 0, true, {1}, {}};
  for (const Draw& draw : DrawCombinations(campaign)) {
    EXPECT_TRUE(!Reduces(draw.spec.kind) || (draw.spec.values & (kNans | kSubnormal)) == 0);
    EXPECT_EQ(draw.spec.memory, Memory::kPlain);
  }
}

TEST(Sweep, HasEachPowerOfTwoAndThresholdWithItsNeighbors) {
  Campaign campaign = Quick(1);
  campaign.thresholds = {12288, 3000001};
  std::set<uint64_t> sizes;
  std::set<std::pair<uint64_t, int>> near;
  for (const Draw& draw : DrawSweep(campaign, PLAIT_ALLGATHER)) {
    sizes.insert(BlockBytes(draw.spec));
    for (const int nudge : {-1, 0, 1}) {
      near.emplace((draw.spec.count - nudge) * BytesOf(draw.spec.type), nudge);
    }
  }
  std::vector<uint64_t> marks{12288, 12288 / 3, 3000001};
  for (uint64_t bytes = 1; bytes <= 1 << 24; bytes *= 2) marks.push_back(bytes);
  for (const uint64_t bytes : marks) {
    for (const int nudge : {-1, 0, 1}) EXPECT_TRUE(near.contains({bytes, nudge})) << bytes;
  }
  for (uint64_t bytes = 1; bytes < 1 << 21; bytes = *sizes.upper_bound(bytes)) {
    EXPECT_LE(*sizes.upper_bound(bytes), bytes + bytes / 2 + 1) << "a gap after " << bytes;
  }
}

TEST(TestData, PairsEverySpecialValueWithEveryOther) {
  const TestData data({.type = PLAIT_FLOAT16, .values = kSpecial, .salt = 5}, 2);
  std::set<std::pair<Bits, Bits>> pairs;
  for (uint64_t index = 0; index < 1000; ++index) {
    pairs.insert(std::minmax({data.Element(0, index), data.Element(1, index)}));
  }
  constexpr auto kValues = std::to_array<Bits>(
      {0, 0x400, 0x3c00, 0x7bff, 0x7c00, 0x7c01, 0x7e00, 0x8000, 0xfbff, 0xfc00, 0xffff});
  for (const Bits a : kValues) {
    for (const Bits b : kValues) EXPECT_TRUE(a > b || pairs.contains({a, b})) << a << " " << b;
  }
}

TEST(Reference, AcceptsOnlyWhatIeeeAllows) {
  const auto accepts = [](plait_reduction reduction, long double a, long double b,
                          long double result) {
    const auto bits = [](long double value) { return EncodeFloat(PLAIT_FLOAT64, value); };
    return Reduce(PLAIT_FLOAT64, reduction, std::array{bits(a), bits(b)}, 1, true)
        .Accepts(PLAIT_FLOAT64, bits(result));
  };
  EXPECT_FALSE(accepts(PLAIT_SUM, -0.0, -0.0, 0));
  EXPECT_FALSE(accepts(PLAIT_SUM, 0x1p-1074, 0x1p-1074, 0));
  EXPECT_FALSE(accepts(PLAIT_SUM, INFINITY, 1, 1));
  EXPECT_FALSE(accepts(PLAIT_PRODUCT, 0x1p1000, 0x1p1000, 0x1p1023));
  EXPECT_FALSE(accepts(PLAIT_MAX, -1, -0.0, 0));
  EXPECT_TRUE(accepts(PLAIT_MAX, 0, -0.0, -0.0));
  EXPECT_TRUE(accepts(PLAIT_SUM, INFINITY, -INFINITY, NAN));
}

TEST(Shrink, KeepsOnlyTheCause) {
  using Fault = std::function<bool(const Spec&, int)>;
  const Spec everything = ParseSpec(
      "reduce_scatterv,count=700001,type=bfloat16,reduction=max,scale=3,memory=mixed,skew=5,"
      "guard=alternating,values=exact:special:nan:subnormal,offsets,in_place,posted,salt=9");
  const std::vector<std::tuple<Fault, std::string, int, std::string>> faults{
      {[](const Spec& spec, int ranks) { return BlockBytes(spec) >= 65536 && ranks > 2; },
       "count=16384", 3, "COL-8"},
      {[](const Spec& spec, int) { return spec.type == PLAIT_BFLOAT16 && spec.count > 1000; },
       "count=1001,type=bfloat16", 1, "NUM-2"},
      {[](const Spec& spec, int) { return spec.count > 4096 && spec.count % 2 == 1; }, "count=4097",
       1, "COL-8"},
      {[](const Spec& spec, int ranks) { return spec.in_place && ranks % 2 == 1 && ranks > 1; },
       "count=1,in_place", 3, "COL-11"},
      {[](const Spec& spec, int) { return (spec.values & kSubnormal) != 0; },
       "count=1,values=subnormal", 1, "NUM-11"},
      {[](const Spec& spec, int) { return spec.guard >= Guard::kAfter; }, "count=1,guard=after", 1,
       "EDG-5"},
  };
  for (const auto& [fault, text, ranks, requirement] : faults) {
    const Fault& fails = fault;
    const Trial smallest =
        Shrink({everything, 7}, [&](const Trial& trial) { return fails(trial.spec, trial.ranks); });
    EXPECT_EQ(FormatSpec(smallest.spec), "reduce_scatterv," + text);
    EXPECT_EQ(smallest.ranks, ranks);
    EXPECT_EQ(BrokenRequirement(smallest.spec), requirement);
  }
}

TEST(Shrink, TriesOnlyLegalCalls) {
  Campaign campaign = Quick(1);
  campaign.level = Level::kSmoke;
  Random random(1, 1);
  for (const Draw& draw : DrawCombinations(campaign)) {
    Shrink({draw.spec, campaign.groups[draw.group]}, [&](const Trial& trial) {
      EXPECT_NO_THROW(ParseSpec(FormatSpec(trial.spec))) << FormatSpec(trial.spec);
      EXPECT_LT(trial.spec.root, trial.ranks);
      return random.Below(4) == 0;
    });
  }
}

TEST(SpecText, TakesWhatPeopleTypeAndRefusesTheRest) {
  EXPECT_EQ(ParseSpec(" AllReduce, Count = 17 ,IN_PLACE,"),
            ParseSpec("allreduce,count=17,in_place"));
  for (const char* text :
       {"", "allred", "barrier", "send,in_place", "allreduce,count=-1", "allreduce,count=1x",
        "allreduce,type=int8,scale=2", "allreduce,reduction=bit_or",
        "allreduce,values=", "allreduce,skew=64", "allreduce,color=red", "allreduce,posted=no"}) {
    EXPECT_THROW(ParseSpec(text), tools::CannotRun) << text;
  }
}

}  // namespace
}  // namespace plait::conformance
