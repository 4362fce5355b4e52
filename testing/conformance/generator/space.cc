#include "testing/conformance/generator/space.h"

#include <algorithm>
#include <bit>

namespace plait::conformance {
namespace {

constexpr int kNoReduction = PLAIT_BIT_XOR + 1;
enum Matching : uint8_t { kTagZero, kAnyTag, kAnySource };
enum Alignment : uint8_t { kPageStart, kPageEnd, kDiffersByRank, kElement, kOdd, kAlignments };

bool Applies(plait_reduction reduction, plait_type type) {
  static const auto kReductions = [] {
    std::vector<std::vector<plait_reduction>> all;
    for (const plait_type each : AllTypes()) all.push_back(ReductionsFor(each));
    return all;
  }();
  return std::ranges::count(kReductions[type], reduction) != 0;
}

// A send's root is one less than its distance, so its last value is a send to self.
int RootAt(const Point& point, int ranks, Random& random) {
  if (point[kRoot] == kLastRank) return ranks - 1;
  return point[kRoot] == kMiddleRank && ranks > 2 ? 1 + static_cast<int>(random.Below(ranks - 2))
                                                  : 0;
}

void Align(Spec& spec, int alignment, Random& random) {
  constexpr std::array kGuards{Guard::kBefore, Guard::kAfter, Guard::kAlternating,
                               Guard::kAlternating, Guard::kAlternating};
  spec.guard = kGuards.at(alignment);
  const int bytes = std::max(BytesOf(spec.type), 2);
  if (alignment == kElement) spec.skew = bytes * static_cast<int>(1 + random.Below(64 / bytes - 1));
  if (alignment == kOdd) spec.skew = 1 + 2 * static_cast<int>(random.Below(4));
}

}  // namespace

Space::Space(const Campaign& campaign, std::optional<plait_kind> only)
    : campaign_(campaign), kinds_(only ? std::vector{*only} : SendAndCollectives()) {
  values_.fill(2);
  values_[kKind] = static_cast<int>(kinds_.size());
  values_[kType] = static_cast<int>(AllTypes().size());
  values_[kReduction] = kNoReduction + 1;
  values_[kRoot] = kRoots;
  values_[kGroup] = static_cast<int>(campaign.groups.size());
  const bool tagged = Has(PLAIT_CAPABILITY_TAGGED);
  values_[kMatching] = 1 + (Has(PLAIT_CAPABILITY_ANY_SOURCE) ? kAnySource
                            : tagged                         ? kAnyTag
                                                             : kTagZero);
  values_[kRoom] = tagged ? static_cast<int>(Room::kSmaller) + 1 : 1;
  values_[kAlignment] = kAlignments;
  values_[kMemory] = campaign.on_device ? 1 : static_cast<int>(Memory::kSharedOutput) + 1;
}

// Judges only the values that are set.
bool Space::IsLegal(const Point& point) const {
  const auto set = [&](Dimension dimension) { return point[dimension] != kUnset; };
  if (set(kType)) {
    if (point[kScale] == 1 && !IsFloat(point[kType])) return false;
    if (set(kReduction) && point[kReduction] != kNoReduction &&
        !Applies(point[kReduction], point[kType])) {
      return false;
    }
  }
  if (!set(kKind)) return true;
  const plait_kind kind = kinds_[point[kKind]];
  if (kind != PLAIT_SEND && (point[kMatching] > 0 || point[kRoom] > 0)) return false;
  return (!set(kReduction) || (point[kReduction] != kNoReduction) == Reduces(kind)) &&
         (!set(kRoot) || (point[kRoot] != kNoRoot) == TakesRoot(kind)) &&
         (point[kScale] != 1 || Reduces(kind)) && (point[kInPlace] != 1 || HasInPlaceForm(kind)) &&
         (point[kOffsets] != 1 || HasVariableCounts(kind));
}

bool Space::Complete(Point& point, Random& random, const Score& score) const {
  if (!IsLegal(point)) return false;
  const auto dimension = static_cast<int>(std::ranges::find(point, kUnset) - point.begin());
  if (dimension == kDimensions) return true;
  std::vector<std::pair<int, int>> choices;
  for (point[dimension] = 0; point[dimension] < values_[dimension]; ++point[dimension]) {
    choices.emplace_back(score ? score(point, dimension) : 0, point[dimension]);
  }
  random.Shuffle(choices);
  std::ranges::stable_sort(choices, std::greater(), &std::pair<int, int>::first);
  for (const auto& choice : choices) {
    point[dimension] = choice.second;
    if (Complete(point, random, score)) return true;
  }
  point[dimension] = kUnset;
  return false;
}

Draw Space::At(const Point& point, uint64_t bytes, Random& random) const {
  Spec spec{.kind = kinds_[point[kKind]],
            .count = std::max<uint64_t>(bytes / BytesOf(point[kType]), 1),
            .type = point[kType],
            .reduction = point[kReduction] == kNoReduction ? PLAIT_SUM : point[kReduction],
            .root = RootAt(point, RanksAt(point), random),
            .in_place = point[kInPlace] == 1,
            .memory = static_cast<Memory>(point[kMemory]),
            .scattered = point[kOffsets] == 1,
            .values = kExact | kSpecial,
            .salt = random.Below(1'000'000),
            .read_only = point[kInPlace] == 0,
            .reuse_input = point[kInPlace] == 0,
            .posted = point[kPosted] == 1,
            .any_source = point[kMatching] == kAnySource,
            .room = static_cast<Room>(point[kRoom])};
  // Messages with one tag have one sender, so a receive from any source cannot take a later call's.
  if (point[kMatching] != kTagZero) spec.tag = 1U << 31 | random.Below(1 << 19) << 12 | spec.root;
  if (point[kScale] == 1) spec.scale = random.OneOf(std::array{0.5, -0.375, 3.0, 0.1});
  Align(spec, point[kAlignment], random);
  if (IsFloat(spec.type)) {
    const bool reduces = Reduces(spec.kind);
    if (reduces) spec.values |= kRounding;
    if (!reduces || Has(PLAIT_CAPABILITY_NAN_WINS)) spec.values |= kNans;
    if (!reduces || Has(PLAIT_CAPABILITY_SUBNORMALS)) spec.values |= kSubnormal;
  }
  return {point[kGroup], spec};
}

Draw Space::Any(uint64_t end, Random& random) const {
  Point point = AnyPoint();
  Complete(point, random);
  return At(point, DrawBytes(1, end, BytesOf(point[kType]), random), random);
}

uint64_t DrawBytes(uint64_t least, uint64_t end, int element_bytes, Random& random) {
  const int octaves = std::bit_width((end - 1) / least);
  const uint64_t octave = least << random.Below(octaves);
  const uint64_t element = element_bytes;
  const std::array choices{octave, octave + element, 2 * octave - std::min(octave, element)};
  const uint64_t bytes = random.Below(2) == 0 ? random.OneOf(choices) : end;
  return bytes < end ? bytes : octave + random.Below(std::min(octave, end - octave));
}

}  // namespace plait::conformance
