// The one table of each of: types, reductions, kinds of operation and statuses. A row is found by
// its constant's value, and nothing else may rely on the order of those values.
//
// `abi_minor` is the ABI version that added a row, as a literal number. See abi_gate.h.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "plait/plait.h"

namespace plait::core {

enum class Family : uint8_t { kBytes, kBool, kSigned, kUnsigned, kFloat };

struct TypeTraits {
  const char* name;
  uint8_t bytes;
  Family family;
  bool narrow_range = false;  // A sum easily overflows where the average would not.
  uint16_t abi_minor = 0;
};

// Indexed by plait_type.
constexpr auto kTypes = std::to_array<TypeTraits>({
    {"byte", 1, Family::kBytes},
    {"bool", 1, Family::kBool},
    {"int8", 1, Family::kSigned},
    {"uint8", 1, Family::kUnsigned},
    {"int16", 2, Family::kSigned},
    {"uint16", 2, Family::kUnsigned},
    {"int32", 4, Family::kSigned},
    {"uint32", 4, Family::kUnsigned},
    {"int64", 8, Family::kSigned},
    {"uint64", 8, Family::kUnsigned},
    {.name = "float16", .bytes = 2, .family = Family::kFloat, .narrow_range = true},
    {"bfloat16", 2, Family::kFloat},
    {"float32", 4, Family::kFloat},
    {"float64", 8, Family::kFloat},
    {"float8_e4m3", 1, Family::kFloat, true, 4},
    {"float8_e5m2", 1, Family::kFloat, true, 4},
});

struct ReductionTraits {
  const char* name;
  bool bitwise;
  uint16_t abi_minor = 0;
};

// Indexed by plait_reduction.
constexpr auto kReductions = std::to_array<ReductionTraits>({
    {"sum", false},
    {"product", false},
    {"min", false},
    {"max", false},
    {"average", false},
    {"bit_and", true},
    {"bit_or", true},
    {"bit_xor", true},
});

constexpr bool Applies(plait_reduction reduction, plait_type type) {
  switch (kTypes[type].family) {
    case Family::kBytes:
      return kReductions[reduction].bitwise;
    case Family::kBool:
      return reduction != PLAIT_AVERAGE;
    case Family::kFloat:
      return !kReductions[reduction].bitwise;
    default:
      return true;
  }
}

// How much of a buffer an operation uses.
enum class Shape : uint8_t {
  kNone,
  kOne,      // `count` elements.
  kPerRank,  // `count` elements for each rank.
  kCounted,  // A block for each rank, as the counts and offsets say.
};

enum class Class : uint8_t { kNone, kCollective, kPointToPoint };

// What only the root does. `peer` names that rank.
enum class Root : uint8_t { kNone, kSends, kReceives };

struct KindTraits {
  const char* name;
  Class op_class;
  Shape input;
  Shape output;
  Root root = Root::kNone;
  bool reduces = false;
  plait_kind v_form = 0;  // The same collective with a count for each rank, if there is one.
  uint16_t abi_minor = 0;

  constexpr bool collective() const { return op_class == Class::kCollective; }
  constexpr bool point_to_point() const { return op_class == Class::kPointToPoint; }
  constexpr bool rooted() const { return root != Root::kNone; }
  constexpr bool counted() const { return input == Shape::kCounted || output == Shape::kCounted; }
};

// Indexed by plait_kind.
constexpr auto kKinds = [] {
  using enum Shape;
  constexpr Class kCollective = Class::kCollective;
  constexpr Class kPointToPoint = Class::kPointToPoint;
  return std::to_array<KindTraits>({
      {nullptr, Class::kNone, kNone, kNone},
      {"barrier", kCollective, kNone, kNone},
      {"broadcast", kCollective, kOne, kOne, Root::kSends},
      {"allreduce", kCollective, kOne, kOne, Root::kNone, true},
      {"reduce", kCollective, kOne, kOne, Root::kReceives, true},
      {"allgather", kCollective, kOne, kPerRank, Root::kNone, false, PLAIT_ALLGATHERV},
      {"allgatherv", kCollective, kOne, kCounted},
      {"gather", kCollective, kOne, kPerRank, Root::kReceives, false, PLAIT_GATHERV},
      {"gatherv", kCollective, kOne, kCounted, Root::kReceives},
      {"scatter", kCollective, kPerRank, kOne, Root::kSends, false, PLAIT_SCATTERV},
      {"scatterv", kCollective, kCounted, kOne, Root::kSends},
      {"reduce_scatter", kCollective, kPerRank, kOne, Root::kNone, true, PLAIT_REDUCE_SCATTERV},
      {"reduce_scatterv", kCollective, kCounted, kOne, Root::kNone, true},
      {"alltoall", kCollective, kPerRank, kPerRank, Root::kNone, false, PLAIT_ALLTOALLV},
      {"alltoallv", kCollective, kCounted, kCounted},
      {"send", kPointToPoint, kOne, kNone},
      {"recv", kPointToPoint, kNone, kOne},
  });
}();

// A trait of every kind as one constant, which spares a small call its look-ups.
template <bool (KindTraits::*Trait)() const>
constexpr uint32_t kKindsWith = [] {
  uint32_t kinds = 0;
  for (size_t kind = 0; kind < kKinds.size(); ++kind)
    kinds |= uint32_t{(kKinds[kind].*Trait)()} << kind;
  return kinds;
}();

constexpr bool IsCollective(plait_kind kind) {
  return (kKindsWith<&KindTraits::collective> >> kind & 1) != 0;
}
constexpr bool IsPointToPoint(plait_kind kind) {
  return (kKindsWith<&KindTraits::point_to_point> >> kind & 1) != 0;
}
constexpr bool IsCounted(plait_kind kind) {
  return (kKindsWith<&KindTraits::counted> >> kind & 1) != 0;
}

struct StatusTraits {
  const char* name;
};

// Indexed by plait_status.
constexpr auto kStatuses = std::to_array<StatusTraits>({{"ok"},
                                                        {"pending"},
                                                        {"invalid"},
                                                        {"unsupported"},
                                                        {"not_found"},
                                                        {"unavailable"},
                                                        {"not_member"},
                                                        {"truncated"},
                                                        {"mismatch"},
                                                        {"timeout"},
                                                        {"peer_lost"},
                                                        {"aborted"},
                                                        {"limit"},
                                                        {"system"}});

template <typename Table>
constexpr bool Has(const Table& table, int64_t value) {
  // Only the first value can be unused.
  const uint64_t first = table[0].name == nullptr ? 1 : 0;
  return static_cast<uint64_t>(value) - first < table.size() - first;
}

// For a failure's status that came from outside the core.
constexpr plait_status KnownFailure(plait_status status) {
  return status > PLAIT_PENDING && Has(kStatuses, status) ? status : PLAIT_ERROR_SYSTEM;
}

// Null if there is no such value.
const char* FormatName(plait_vocabulary vocabulary, int32_t value);
int32_t ParseName(plait_vocabulary vocabulary, std::string_view name);

}  // namespace plait::core
