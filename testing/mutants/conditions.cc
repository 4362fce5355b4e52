#include "testing/mutants/conditions.h"

#include <bit>

namespace plait::mutants {
namespace {

using Drawn = std::optional<Condition>;
using std::to_string;

// Most calls take the usual path, and so most bugs that outlive a first test lie on another.
Drawn Seldom(Random& random, Condition condition) {
  return random.OneIn(4) ? Drawn(std::move(condition)) : std::nullopt;
}

Drawn OfOperation(const Call& call, const Context& /*context*/, Random& random) {
  if (!random.OneIn(4)) {
    return Condition{std::string("the operation is ") + call.traits().name,
                     [kind = call.kind](const Call& c) { return c.kind == kind; }};
  }
  return random.Pick<Condition>({{"the operation reduces", &Call::reduces},
                                 {"the operation has a root", &Call::rooted},
                                 {"the operation has variable counts", &Call::counted},
                                 {"the operation is point-to-point", &Call::point_to_point}});
}

Drawn OfType(const Call& call, const Context& /*context*/, Random& random) {
  if (!call.has_buffer()) return std::nullopt;
  if (!random.OneIn(3)) {
    return Condition{
        std::string("the type is ") + kTypes[call.type].name,
        [type = call.type](const Call& c) { return c.has_buffer() && c.type == type; }};
  }
  const uint64_t width = call.element_bytes();
  return random.Pick<Condition>(
      {{"the type has " + to_string(8 * width) + " bits",
        [=](const Call& c) { return c.has_buffer() && c.element_bytes() == width; }},
       {"the type is a 16-bit float",
        [](const Call& c) { return c.floating() && c.element_bytes() == 2; }},
       {"the type is an unsigned integer",
        [](const Call& c) { return kTypes[c.type].family == TypeTraits::kUnsigned; }}});
}

Drawn OfReduction(const Call& call, const Context& /*context*/, Random& /*random*/) {
  return Condition{std::string("the reduction is ") + kReductions[call.reduction],
                   [reduction = call.reduction](const Call& c) {
                     return c.reduces() && c.reduction == reduction;
                   }};
}

Drawn SizeAtLeast(const Call& call, Random& random) {
  uint64_t least = std::bit_floor(call.bytes());
  if (random.OneIn(3) && call.bytes() >= least + least / 2) least += least / 2;
  return Condition{"the size is at least " + to_string(least) + " bytes",
                   [=](const Call& c) { return c.bytes() >= least; }};
}

// As in a path for short messages.
Drawn SizeBelow(const Call& call, Random& /*random*/) {
  const uint64_t limit = 2 * std::bit_floor(call.bytes());
  if (limit > 65536) return std::nullopt;
  return Condition{"the size is below " + to_string(limit) + " bytes",
                   [=](const Call& c) { return c.kind != PLAIT_BARRIER && c.bytes() < limit; }};
}

// As in the middle one of three protocols: from half an octave to two octaves wide.
Drawn SizeWithin(const Call& call, Random& random) {
  uint64_t least = std::bit_floor(call.bytes());
  uint64_t limit = least * random.Pick({2, 4});
  if (random.OneIn(3)) {
    const uint64_t middle = least + least / 2;
    limit = call.bytes() < middle ? middle : 2 * least;
    if (call.bytes() >= middle) least = middle;
  }
  return Condition{
      "the size is from " + to_string(least) + " to " + to_string(limit - 1) + " bytes",
      [=](const Call& c) { return c.bytes() >= least && c.bytes() < limit; }};
}

// As in the last round of a vector loop, or in dividing the work.
Drawn SizeRemainder(const Call& call, Random& random) {
  const uint64_t divisor = random.Pick({2, 4, 8, 16});
  const uint64_t remainder = call.count % divisor;
  Condition leaves{"the count modulo " + to_string(divisor) + " is " + to_string(remainder),
                   [=](const Call& c) { return c.count != 0 && c.count % divisor == remainder; }};
  if (random.OneIn(2)) return leaves;
  return random.Pick<Condition>(
      {{"the group's size does not divide the count",
        [](const Call& c) { return c.count % c.ranks != 0; }},
       {"the size is no multiple of 64 bytes", [](const Call& c) { return c.bytes() % 64 != 0; }},
       {"the size is a multiple of 4096 bytes",
        [](const Call& c) { return c.count != 0 && c.bytes() % 4096 == 0; }}});
}

// As where two comparisons with one threshold disagree.
Drawn SizeExactly(const Call& call, Random& random) {
  const int beside = random.Between(-1, 1);
  const uint64_t power = call.bytes() - beside * call.element_bytes();
  if (!std::has_single_bit(power)) return std::nullopt;
  constexpr std::array kWords{"one element below ", "exactly ", "one element above "};
  return Condition{std::string("the size is ") + kWords[beside + 1] + to_string(power) + " bytes",
                   [=](const Call& c) {
                     return c.count != 0 && c.bytes() - beside * c.element_bytes() == power;
                   }};
}

Drawn OfSize(const Call& call, const Context& /*context*/, Random& random) {
  if (call.count == 0) return std::nullopt;
  struct Form {
    int weight;
    Drawn (*draw)(const Call&, Random&);
  };
  // Some forms fit few calls. These weights give about 40, 12, 18, 15 and 15 of 100 conditions.
  constexpr auto kForms = std::to_array<Form>({{40, SizeAtLeast},
                                               {20, SizeBelow},
                                               {18, SizeWithin},
                                               {20, SizeRemainder},
                                               {80, SizeExactly}});
  return random.Weighted(kForms).draw(call, random);
}

Drawn OfRoot(const Call& /*call*/, const Context& /*context*/, Random& random) {
  return random.Pick<Condition>(
      {{"the root is not rank 0", [](const Call& c) { return c.rooted() && c.root != 0; }},
       {"the root is the last of several ranks",
        [](const Call& c) { return c.rooted() && c.ranks > 1 && c.root == c.ranks - 1; }},
       {"the root is an odd rank", [](const Call& c) { return c.rooted() && c.root % 2 == 1; }}});
}

Drawn OfInPlace(const Call& call, const Context& /*context*/, Random& random) {
  if (call.in_place) return Condition{"the call is in place", &Call::in_place};
  return Seldom(random, {"the call is out of place", [](const Call& c) {
                           return c.input.used && c.output.used && !c.in_place;
                         }});
}

Drawn OfAlignment(const Call& /*call*/, const Context& /*context*/, Random& random) {
  constexpr auto kLowBits = [](const Call& c) {
    return c.input.page_offset | c.output.page_offset;
  };
  const uint64_t bytes = random.Pick({16, 64});
  return random.Pick<Condition>(
      {{"a buffer is not aligned to its element",
        [=](const Call& c) { return kLowBits(c) % c.element_bytes() != 0; }},
       {"a buffer is not aligned to " + to_string(bytes) + " bytes",
        [=](const Call& c) { return kLowBits(c) % bytes != 0; }},
       {"every buffer is aligned to " + to_string(bytes) + " bytes",
        [=](const Call& c) { return c.has_buffer() && kLowBits(c) % bytes == 0; }}});
}

Drawn OfMemory(const Call& call, const Context& /*context*/, Random& random) {
  constexpr auto kShared = [](const Call& c) { return c.input.shared || c.output.shared; };
  constexpr auto kOrdinary = [](const Call& c) {
    return (c.input.used && !c.input.shared) || (c.output.used && !c.output.shared);
  };
  if (!kOrdinary(call)) {
    return Condition{"every buffer is from plait_alloc",
                     [=](const Call& c) { return kShared(c) && !kOrdinary(c); }};
  }
  if (kShared(call)) {
    return Seldom(random, {"only one of the two buffers is from plait_alloc",
                           [=](const Call& c) { return kShared(c) && kOrdinary(c); }});
  }
  return Seldom(random, {"no buffer is from plait_alloc",
                         [=](const Call& c) { return kOrdinary(c) && !kShared(c); }});
}

Drawn OfScale(const Call& /*call*/, const Context& /*context*/, Random& /*random*/) {
  return Condition{"there is a scale", &Call::scaled};
}

Drawn OfOffsets(const Call& /*call*/, const Context& /*context*/, Random& /*random*/) {
  return Condition{"the blocks are not packed in rank order", &Call::offsets};
}

Drawn OfGroupSize(const Call& call, const Context& /*context*/, Random& random) {
  const int ranks = call.ranks;
  if (random.OneIn(2)) {
    return Condition{"the group's size is " + to_string(ranks),
                     [=](const Call& c) { return c.ranks == ranks; }};
  }
  if (ranks < 3) return std::nullopt;
  return random.Pick<Condition>({{"the group's size is at least " + to_string(ranks),
                                  [=](const Call& c) { return c.ranks >= ranks; }},
                                 {"the group's size is odd and above 1",
                                  [](const Call& c) { return c.ranks % 2 == 1 && c.ranks > 1; }},
                                 {"the group's size is no power of two", [](const Call& c) {
                                    return !std::has_single_bit(static_cast<unsigned>(c.ranks));
                                  }}});
}

Drawn OfRank(const Call& call, const Context& /*context*/, Random& random) {
  return random.Pick<Condition>(
      {{"the rank is " + to_string(call.rank),
        [rank = call.rank](const Call& c) { return c.rank == rank; }},
       {"the rank is not 0", [](const Call& c) { return c.rank != 0; }},
       {"the rank is the last of several",
        [](const Call& c) { return c.ranks > 1 && c.rank == c.ranks - 1; }},
       {"the rank is the root", [](const Call& c) { return c.rooted() && c.rank == c.root; }}});
}

// A counter that overflows spoils every later call, or just the one at which it wraps. That one
// goes wrong whatever its arguments are, so it comes with no condition on them.
Drawn OfAge(const Call& call, const Context& context, Random& random) {
  const bool once = !context.varies_by_call && random.OneIn(3);
  const bool of_kind = (once && context.names_operation) || random.OneIn(3);
  const auto counter = of_kind ? &Call::number_of_kind : &Call::number;
  const uint64_t number = call.*counter;
  return Condition{
      std::string("the call's number ") +
          (of_kind ? "among those of its operation" : "in its group") +
          (once ? " is " : " is at least ") + to_string(number),
      [=](const Call& c) { return once ? c.*counter == number : c.*counter >= number; }};
}

Drawn OfDepth(const Call& call, const Context& /*context*/, Random& /*random*/) {
  if (!call.point_to_point()) return std::nullopt;
  return Condition{std::string("the pending ") + (call.kind == PLAIT_SEND ? "sends" : "receives") +
                       ", with this one, are at least " + to_string(call.pending),
                   [kind = call.kind, pending = call.pending](const Call& c) {
                     return c.kind == kind && c.pending >= pending;
                   }};
}

Drawn OfGroupNumber(const Call& call, const Context& /*context*/, Random& /*random*/) {
  return Condition{"the group's number in its process is at least " + to_string(call.group),
                   [group = call.group](const Call& c) { return c.group >= group; }};
}

constexpr auto kDimensions = std::to_array<Dimension>({
    {"operation", 10, Dimension::kOperation, OfOperation},
    {"type", 8, Dimension::kArgument, OfType},
    {"reduction", 6, Dimension::kArgument, OfReduction},
    {"size", 12, Dimension::kArgument, OfSize},
    {"root", 3, Dimension::kArgument, OfRoot},
    {"in place", 4, Dimension::kArgument, OfInPlace},
    {"alignment", 4, Dimension::kArgument, OfAlignment},
    {"memory", 4, Dimension::kArgument, OfMemory},
    {"scale", 2, Dimension::kArgument, OfScale},
    {"offsets", 2, Dimension::kArgument, OfOffsets},
    {"group size", 6, Dimension::kGroup, OfGroupSize},
    {"rank", 3, Dimension::kGroup, OfRank},
    {"age", 5, Dimension::kCounter, OfAge},
    {"depth", 4, Dimension::kCounter, OfDepth},
    {"group number", 2, Dimension::kCounter, OfGroupNumber},
});

}  // namespace

std::span<const Dimension> Dimensions() { return kDimensions; }

}  // namespace plait::mutants
