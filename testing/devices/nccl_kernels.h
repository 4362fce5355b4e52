// Simulated NCCL's collectives, with the real ones' arithmetic: averages multiply first, partial
// sums are rounded to the type, and min and max drop NaN.
#pragma once

#include <nccl.h>

#include <optional>

#include "testing/devices/wires.h"

namespace plait::simulated {

struct Operation {
  enum class Kind : uint8_t {
    kSend,
    kRecv,
    kBroadcast,
    kGather,
    kScatter,
    kAllGather,
    kAlltoAll,
    kReduce,
    kReduceScatter,
    kAllReduce,
  };

  bool is_p2p() const { return kind == Kind::kSend || kind == Kind::kRecv; }
  bool reduces() const { return kind >= Kind::kReduce; }

  Kind kind;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  int peer;
  cudaStream_t stream;
  ncclRedOp_t op = ncclSum;
  std::optional<uint64_t> factor{};  // Its bits, in a sum that multiplies first.
};

// 0 for a type that is not simulated.
size_t SizeOf(ncclDataType_t type);

// Runs the operations of one NCCL group call.
Wires::Outcome RunKernel(Wires& wires, int device, const std::vector<Operation>& operations);

}  // namespace plait::simulated
