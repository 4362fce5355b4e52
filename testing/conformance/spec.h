// The arguments of one call, and how its buffers lie in memory.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::conformance {

constexpr auto kCollectives = std::to_array<plait_kind>(
    {PLAIT_BROADCAST, PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_ALLGATHER, PLAIT_ALLGATHERV,
     PLAIT_GATHER, PLAIT_GATHERV, PLAIT_SCATTER, PLAIT_SCATTERV, PLAIT_REDUCE_SCATTER,
     PLAIT_REDUCE_SCATTERV, PLAIT_ALLTOALL, PLAIT_ALLTOALLV});
constexpr auto kReducing = std::to_array<plait_kind>(
    {PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_REDUCE_SCATTER, PLAIT_REDUCE_SCATTERV});

// PLAIT_SEND, and then kCollectives.
std::vector<plait_kind> SendAndCollectives();

inline bool IsP2p(plait_kind kind) { return kind == PLAIT_SEND || kind == PLAIT_RECV; }
bool Reduces(plait_kind kind);
bool RootSends(plait_kind kind);
bool RootReceives(plait_kind kind);
bool HasInputBlocks(plait_kind kind);   // One for each rank.
bool HasOutputBlocks(plait_kind kind);  // One for each rank.
bool HasVariableCounts(plait_kind kind);
bool HasInPlaceForm(plait_kind kind);
// Whether Spec::root means anything.
bool TakesRoot(plait_kind kind);

enum class Memory : uint8_t {
  kPlain,
  kShared,  // From plait_alloc.
  kMixed,   // Shared on the odd ranks.
  kSharedInput,
  kSharedOutput,
};

// Where a buffer touches a page that may not be accessed. Device memory has no such pages.
enum class Guard : uint8_t {
  kNone,
  kBefore,
  kAfter,
  kAlternating,  // After it on the even ranks, before it on the odd ones.
};

// Bits for the classes of values that a buffer mixes.
enum ValueClass : uint8_t {
  kExact = 1,       // Reducing them is exact in any order.
  kRounding = 2,    // Reducing them rounds.
  kSpecial = 4,     // Zeros, extremes and infinities, and NaN except in a min or max.
  kNans = 8,        // NaN, in a min or max too.
  kSubnormal = 16,  // Floats below the least normal one.
};

// By bit.
inline constexpr std::array kValueNames{"exact", "rounding", "special", "nan", "subnormal"};

std::string ValueNames(int values, const char* separator);

// The size of a receive's buffer, relative to the message.
enum class Room : uint8_t { kExact, kLarger, kSmaller };

struct Spec {
  bool operator==(const Spec&) const = default;

  // PLAIT_SEND is a batch in which each rank sends to the one `root` + 1 ahead, and receives.
  plait_kind kind = PLAIT_ALLREDUCE;
  uint64_t count = 100;  // A "V" form's blocks vary around this, and some are empty.
  plait_type type = PLAIT_FLOAT32;
  plait_reduction reduction = PLAIT_SUM;
  int root = 0;
  bool in_place = false;
  Memory memory = Memory::kPlain;
  int skew = 0;            // Bytes from the guard page, or else from a cache line. Below 64.
  bool scattered = false;  // A "V" form's blocks lie in reverse, with gaps that differ by rank.
  int values = kExact;
  std::optional<double> scale{};
  uint64_t salt = 0;  // Changes the data, and which blocks are empty.
  Guard guard = Guard::kNone;
  bool read_only = false;    // Write-protects the input, if it has a guard and is not in place.
  bool reuse_input = false;  // The input is overwritten as soon as the call is complete.
  bool posted = false;       // Uses post and wait, and not the blocking call.
  // Only for a send.
  uint32_t tag = 0;
  bool any_source = false;  // Unless the rank sends to itself.
  Room room = Room::kExact;
};

// In words.
std::string Describe(const Spec& spec);

}  // namespace plait::conformance
