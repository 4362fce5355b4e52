// What a trigger can know about one call on one rank.
#pragma once

#include <array>
#include <cstdint>

#include "plait/plait.h"

namespace plait::mutants {

// A plugin links nothing of Plait, so it needs tables of its own.
struct TypeTraits {
  enum Family : uint8_t { kOther, kSigned, kUnsigned, kFloat };
  const char* name;
  uint64_t bytes;
  Family family = kOther;
  int fraction_bits = 0;
};

inline constexpr auto kTypes = std::to_array<TypeTraits>({
    {"byte", 1},
    {"bool", 1},
    {"int8", 1, TypeTraits::kSigned},
    {"uint8", 1, TypeTraits::kUnsigned},
    {"int16", 2, TypeTraits::kSigned},
    {"uint16", 2, TypeTraits::kUnsigned},
    {"int32", 4, TypeTraits::kSigned},
    {"uint32", 4, TypeTraits::kUnsigned},
    {"int64", 8, TypeTraits::kSigned},
    {"uint64", 8, TypeTraits::kUnsigned},
    {"float16", 2, TypeTraits::kFloat, 10},
    {"bfloat16", 2, TypeTraits::kFloat, 7},
    {"float32", 4, TypeTraits::kFloat, 23},
    {"float64", 8, TypeTraits::kFloat, 52},
    {"float8_e4m3", 1},
    {"float8_e5m2", 1},
});

inline constexpr std::array kReductions{"sum",     "product", "min",    "max",
                                        "average", "bit_and", "bit_or", "bit_xor"};

// A buffer has no block, one, one of `count` for each rank, or one for each rank at an offset.
enum class Shape : uint8_t { kNone, kOne, kPerRank, kCounted };

struct KindTraits {
  enum Root : uint8_t { kNoRoot, kRootSends, kRootReceives };
  const char* name;
  Shape input;
  Shape output;
  Root root = kNoRoot;
  bool reduces = false;
};

inline constexpr auto kKinds = std::to_array<KindTraits>({
    {"", Shape::kNone, Shape::kNone},
    {"barrier", Shape::kNone, Shape::kNone},
    {"broadcast", Shape::kOne, Shape::kOne, KindTraits::kRootSends},
    {"allreduce", Shape::kOne, Shape::kOne, KindTraits::kNoRoot, true},
    {"reduce", Shape::kOne, Shape::kOne, KindTraits::kRootReceives, true},
    {"allgather", Shape::kOne, Shape::kPerRank},
    {"allgatherv", Shape::kOne, Shape::kCounted},
    {"gather", Shape::kOne, Shape::kPerRank, KindTraits::kRootReceives},
    {"gatherv", Shape::kOne, Shape::kCounted, KindTraits::kRootReceives},
    {"scatter", Shape::kPerRank, Shape::kOne, KindTraits::kRootSends},
    {"scatterv", Shape::kCounted, Shape::kOne, KindTraits::kRootSends},
    {"reduce_scatter", Shape::kPerRank, Shape::kOne, KindTraits::kNoRoot, true},
    {"reduce_scatterv", Shape::kCounted, Shape::kOne, KindTraits::kNoRoot, true},
    {"alltoall", Shape::kPerRank, Shape::kPerRank},
    {"alltoallv", Shape::kCounted, Shape::kCounted},
    {"send", Shape::kOne, Shape::kNone},
    {"recv", Shape::kNone, Shape::kOne},
});

constexpr uint64_t kPageBytes = 4096;

struct Buffer {
  bool used = false;         // On this rank.
  bool shared = false;       // From plait_alloc.
  uint64_t page_offset = 0;  // Of its address.
};

struct Call {
  const KindTraits& traits() const { return kKinds[kind]; }
  uint64_t element_bytes() const { return kTypes[type].bytes; }
  uint64_t bytes() const { return count * element_bytes(); }
  bool reduces() const { return traits().reduces; }
  bool rooted() const { return traits().root != KindTraits::kNoRoot; }
  bool point_to_point() const { return kind == PLAIT_SEND || kind == PLAIT_RECV; }
  bool counted() const {
    return traits().input == Shape::kCounted || traits().output == Shape::kCounted;
  }
  bool floating() const { return kTypes[type].family == TypeTraits::kFloat; }
  bool has_buffer() const { return input.used || output.used; }
  // In place, this rank's own block already has its result, unless other ranks add to it.
  bool keeps_own_block() const { return in_place && (!reduces() || ranks == 1); }

  plait_kind kind = PLAIT_BARRIER;
  plait_type type = PLAIT_BYTE;
  plait_reduction reduction = PLAIT_SUM;
  uint64_t count = 0;  // In the longest block.
  int ranks = 1;
  int rank = 0;
  int root = 0;
  Buffer input{};
  Buffer output{};
  bool in_place = false;
  bool scaled = false;
  bool offsets = false;    // Blocks are not packed in rank order.
  int written_blocks = 0;  // Of the output, that the call must change.
  // The group's previous receive has the same source and tag as this one, and is still pending.
  bool queued = false;

  // These count from 1, and include this call.
  uint64_t number = 1;          // Among the group's calls.
  uint64_t number_of_kind = 1;  // Among the group's calls of this operation.
  uint64_t pending = 1;         // The group's calls of this operation that are not complete.
  uint64_t group = 1;           // Among the groups that the process has opened.
};

}  // namespace plait::mutants
