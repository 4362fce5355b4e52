#include "testing/mutants/mutant.h"

#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <utility>

namespace plait::mutants {
namespace {

// An id's high bits choose the effect and the number of conditions, its middle bits the dimensions,
// and its low bits the witness and the conditions. The search never redraws the high bits, and
// redraws the middle ones only after many failures, so that triggers that are hard to satisfy are
// drawn as often as easy ones.
constexpr int kEffectShift = 28;
constexpr int kDimensionShift = 12;

constexpr int kLargestPower = 24;  // 16 MiB

bool IsLegal(plait_reduction reduction, plait_type type) {
  const bool bitwise = reduction >= PLAIT_BIT_AND;
  if (type == PLAIT_BYTE) return bitwise;
  if (type == PLAIT_BOOL) return reduction != PLAIT_AVERAGE;
  return !bitwise || kTypes[type].family != TypeTraits::kFloat;
}

// Sizes are uniform in their logarithm, and half of them lie at or beside a power of two.
uint64_t DrawCount(uint64_t element_bytes, Random& random) {
  const int exponent = random.Between(3, kLargestPower);
  const uint64_t power = (uint64_t{1} << exponent) / element_bytes;
  if (random.OneIn(2) && exponent < kLargestPower) return power + random.Below(power);
  return std::max<uint64_t>(1, power + random.Between(-1, 1));
}

// Counters have 8, 15 or 16 bits, and tables and rings have a power of two of entries.
uint64_t DrawLimit(std::initializer_list<int> exponents, Random& random) {
  const uint64_t power = uint64_t{1} << random.Pick(exponents);
  return power + random.Below(2);
}

Buffer DrawBuffer(uint64_t element_bytes, Random& random) {
  const bool shared = random.OneIn(2);
  return {.shared = shared, .page_offset = random.Pick<uint64_t>({0, 0, 1, element_bytes, 16})};
}

// Makes the fields that follow from others agree with them.
void Normalize(Call& call, Effect::Edge edge) {
  const KindTraits& kind = call.traits();
  const bool root = call.rank == call.root;
  call.input.used = kind.input != Shape::kNone && (root || kind.root != KindTraits::kRootSends);
  call.output.used =
      kind.output != Shape::kNone && (root || kind.root != KindTraits::kRootReceives);
  call.in_place &= call.input.used && call.output.used &&
                   (kind.input == Shape::kOne || kind.output == Shape::kOne);
  call.offsets &= call.ranks > 1 && ((call.input.used && kind.input == Shape::kCounted) ||
                                     (call.output.used && kind.output == Shape::kCounted));
  call.scaled &= call.reduces() && call.floating();
  call.queued &= call.kind == PLAIT_RECV;
  if (edge == Effect::kInputStart) call.input.page_offset = 0;
  if (edge == Effect::kInputEnd) {
    call.input.page_offset = (0 - ExtentBytes(call, kind.input)) % kPageBytes;
  }
  if (call.in_place) {
    const bool in_output = kind.output != Shape::kOne;
    const Buffer& outer = in_output ? call.output : call.input;
    const uint64_t own_block = kind.input == kind.output ? 0 : call.rank * Stride(call);
    (in_output ? call.input : call.output) = {
        true, outer.shared, (outer.page_offset + own_block * call.element_bytes()) % kPageBytes};
  }
  if (!call.input.used) call.input = {};
  if (!call.output.used) call.output = {};
  const int blocks = kind.output == Shape::kOne ? 1 : call.ranks;
  call.written_blocks = call.output.used ? blocks - (call.keeps_own_block() ? 1 : 0) : 0;
}

Call DrawCall(Effect::Edge edge, Random& random) {
  Call call{.kind = random.Between(PLAIT_BARRIER, PLAIT_RECV)};
  call.ranks = random.Between(call.point_to_point() ? 2 : 1, 8);
  call.rank = random.Between(0, call.ranks - 1);
  if (call.rooted()) call.root = random.OneIn(2) ? call.rank : random.Between(0, call.ranks - 1);
  if (call.kind != PLAIT_BARRIER) {
    call.type = random.Between(PLAIT_BYTE, PLAIT_FLOAT64);
    call.count = DrawCount(call.element_bytes(), random);
  }
  while (call.reduces()) {
    call.reduction = random.Between(PLAIT_SUM, PLAIT_BIT_XOR);
    if (IsLegal(call.reduction, call.type)) break;
  }
  call.input = DrawBuffer(call.element_bytes(), random);
  call.output = DrawBuffer(call.element_bytes(), random);
  for (bool* flag : {&call.in_place, &call.scaled, &call.offsets, &call.queued}) {
    *flag = random.OneIn(2);
  }
  call.number = call.number_of_kind =
      DrawLimit({3, 4, 5, 6, 7, 8, 8, 8, 10, 11, 12, 14, 15, 16, 16, 16}, random);
  call.pending = DrawLimit({2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, random);
  call.group = DrawLimit({1, 2, 3, 4, 5, 6}, random);
  Normalize(call, edge);
  return call;
}

// In the table's order. A bug has at most one counter, and a reduction kernel has none.
std::vector<const Dimension*> DrawDimensions(const Effect& effect, size_t count, Random& random) {
  std::vector<const Dimension*> chosen;
  bool may_count = effect.family != Effect::kArithmetic;
  while (chosen.size() < count) {
    const Dimension* const dimension = &random.Weighted(Dimensions());
    if (std::ranges::count(chosen, dimension) != 0) continue;
    if (dimension->of == Dimension::kCounter && !std::exchange(may_count, false)) continue;
    chosen.push_back(dimension);
  }
  std::ranges::sort(chosen);
  return chosen;
}

std::optional<Mutant> Decode(uint64_t id) {
  struct Length {
    int weight;
    size_t conditions;
  };
  constexpr auto kLengths = std::to_array<Length>({{30, 1}, {40, 2}, {25, 3}, {5, 4}});
  Random for_effect(id >> kEffectShift);
  Random for_dimensions(id >> kDimensionShift);
  Random random(id);
  Mutant mutant{id, &for_effect.Weighted(Effects())};
  mutant.witness = DrawCall(mutant.effect->edge, random);
  if (!mutant.effect->applies(mutant.witness)) return std::nullopt;
  Context context;
  // Counters come last, when the context is complete.
  for (const Dimension* dimension :
       DrawDimensions(*mutant.effect, for_effect.Weighted(kLengths).conditions, for_dimensions)) {
    std::optional<Condition> condition = dimension->draw(mutant.witness, context, random);
    if (!condition || !condition->holds(mutant.witness)) return std::nullopt;
    mutant.trigger.push_back(std::move(*condition));
    context.names_operation |= dimension->of == Dimension::kOperation;
    context.varies_by_call |= dimension->of == Dimension::kArgument;
  }
  return mutant;
}

}  // namespace

std::string Mutant::Name() const {
  std::array<char, 17> text{};
  std::snprintf(text.data(), text.size(), "%012" PRIx64, id);
  return text.data();
}

std::string Mutant::Description() const {
  std::string words = effect->words;
  for (size_t index = 0; index < trigger.size(); ++index) {
    words += index == 0 ? ", when " : index + 1 == trigger.size() ? " and " : ", ";
    words += trigger[index].words;
  }
  return words;
}

std::vector<Mutant> DrawMutants(uint64_t seed, int count) {
  std::vector<Mutant> mutants;
  Random random(Random(seed).Next());
  while (std::ssize(mutants) < count) {
    std::optional<Mutant> mutant;
    uint64_t id = random.Next() >> 16 >> kDimensionShift << kDimensionShift;
    while (!(mutant = Decode(id))) ++id;
    mutants.push_back(std::move(*mutant));
  }
  return mutants;
}

std::optional<Mutant> FindMutant(const std::string& name) {
  uint64_t id = 0;
  const char* const end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data(), end, id, 16);
  return parsed.ec == std::errc() && parsed.ptr == end ? Decode(id) : std::nullopt;
}

Call SimplestWitness(const Mutant& mutant) {
  Call simplest = mutant.witness;
  const auto attempt = [&](auto change) {
    Call call = simplest;
    change(call);
    Normalize(call, mutant.effect->edge);
    if (mutant.Fires(call)) simplest = call;
  };
  for (const auto counter : {&Call::number, &Call::number_of_kind, &Call::pending, &Call::group}) {
    attempt([&](Call& call) { call.*counter = 1; });
  }
  for (const auto flag : {&Call::in_place, &Call::scaled, &Call::offsets, &Call::queued}) {
    attempt([&](Call& call) { call.*flag = false; });
  }
  // This keeps the remainders.
  attempt([](Call& call) { call.count = std::min(call.count, call.count % 64 + 64); });
  for (int ranks = simplest.ranks - 1; ranks >= 2; --ranks) {
    attempt([&](Call& call) {
      call.ranks = ranks;
      call.rank = std::min(call.rank, ranks - 1);
      call.root = std::min(call.root, ranks - 1);
    });
  }
  return simplest;
}

}  // namespace plait::mutants
