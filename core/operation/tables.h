// The one list of each of: types, reductions, kinds of operation and statuses.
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
    {"float16", 2, Family::kFloat},
    {"bfloat16", 2, Family::kFloat},
    {"float32", 4, Family::kFloat},
    {"float64", 8, Family::kFloat},
});

struct ReductionTraits {
  const char* name;
  bool bitwise;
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

enum class Peer : uint8_t { kNone, kRootGives, kRootGets, kPartner };

struct KindTraits {
  const char* name;
  Shape input;
  Shape output;
  Peer peer;
  bool reduces;

  constexpr bool rooted() const { return peer == Peer::kRootGives || peer == Peer::kRootGets; }
  constexpr bool transfer() const { return peer == Peer::kPartner; }
  constexpr bool counted() const { return input == Shape::kCounted || output == Shape::kCounted; }
};

// Indexed by plait_kind.
constexpr auto kKinds = std::to_array<KindTraits>({
    {nullptr, Shape::kNone, Shape::kNone, Peer::kNone, false},
    {"barrier", Shape::kNone, Shape::kNone, Peer::kNone, false},
    {"broadcast", Shape::kOne, Shape::kOne, Peer::kRootGives, false},
    {"allreduce", Shape::kOne, Shape::kOne, Peer::kNone, true},
    {"reduce", Shape::kOne, Shape::kOne, Peer::kRootGets, true},
    {"allgather", Shape::kOne, Shape::kPerRank, Peer::kNone, false},
    {"allgatherv", Shape::kOne, Shape::kCounted, Peer::kNone, false},
    {"gather", Shape::kOne, Shape::kPerRank, Peer::kRootGets, false},
    {"gatherv", Shape::kOne, Shape::kCounted, Peer::kRootGets, false},
    {"scatter", Shape::kPerRank, Shape::kOne, Peer::kRootGives, false},
    {"scatterv", Shape::kCounted, Shape::kOne, Peer::kRootGives, false},
    {"reduce_scatter", Shape::kPerRank, Shape::kOne, Peer::kNone, true},
    {"reduce_scatterv", Shape::kCounted, Shape::kOne, Peer::kNone, true},
    {"alltoall", Shape::kPerRank, Shape::kPerRank, Peer::kNone, false},
    {"alltoallv", Shape::kCounted, Shape::kCounted, Peer::kNone, false},
    {"send", Shape::kOne, Shape::kNone, Peer::kPartner, false},
    {"recv", Shape::kNone, Shape::kOne, Peer::kPartner, false},
});

// A trait of every kind as one constant, which spares a small call its look-ups.
template <bool (KindTraits::*Trait)() const>
constexpr uint32_t kKindsWith = [] {
  uint32_t kinds = 0;
  for (size_t kind = 0; kind < kKinds.size(); ++kind)
    kinds |= uint32_t{(kKinds[kind].*Trait)()} << kind;
  return kinds;
}();

constexpr bool IsTransfer(plait_kind kind) {
  return (kKindsWith<&KindTraits::transfer> >> kind & 1) != 0;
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
