// What ranks must agree on in a collective, and how to say it.
#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "core/operation/traits.h"
#include "plait/plugin.h"

namespace plait::core {

// Calls of different forms never match, whatever else they share.
enum class Form : uint8_t {
  kOnHost,
  kSplit,     // The allgather of a split.
  kStaged,    // Device memory, through the host.
  kOnDevice,  // Device memory, through a plugin that moves it.
  kAdmit,     // The allreduce that begins an admission.
  kMerge,     // The barrier that begins a merge.
};

// The name of a call that the core makes by itself, on the host. Null for the application's.
constexpr const char* NameOfOwnCall(Form form) {
  return form == Form::kSplit   ? "split"
         : form == Form::kAdmit ? "admit"
         : form == Form::kMerge ? "merge"
                                : nullptr;
}

// The core's reading of a plait_fingerprint. Also summarizes a send or receive.
struct Call {
  uint64_t sequence;
  uint64_t count;
  double scale;
  int32_t peer;
  uint8_t kind;
  uint8_t type;
  uint8_t reduction;
  Form form : 5;
  bool continued : 1;  // The collective after it is coalesced.
  bool coalesced : 1;  // Launched together with the collective before it.
  bool captured : 1;   // Put into a graph.
};

// Whole words, in Call's layout: a processor is slow to read back what it wrote in smaller parts.
inline plait_fingerprint Fingerprint(const plait_task& task, uint64_t sequence,
                                     Form form = Form::kOnHost) {
  const auto field = [](int32_t value, int shift) {
    return uint64_t{static_cast<uint32_t>(value)} << shift;
  };
  return {{sequence, IsCounted(task.kind) ? 0 : task.count, std::bit_cast<uint64_t>(task.scale),
           field(task.peer, 0) | field(task.kind, 32) | field(task.type, 40) |
               field(task.reduction, 48) | field(static_cast<uint8_t>(form), 56)}};
}

inline Call Unpack(const plait_fingerprint& print) { return std::bit_cast<Call>(print); }
inline plait_fingerprint Pack(const Call& call) { return std::bit_cast<plait_fingerprint>(call); }

// "reduce #7 (64 float32, sum, root 0)" or "send (8 int32, to rank 1)".
std::string Describe(const Call& call);
std::string DescribeMismatch(int rank, const Call& call, int other_rank, const Call& other);

}  // namespace plait::core
