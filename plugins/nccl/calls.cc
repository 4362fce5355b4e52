#include "plugins/nccl/calls.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "plugins/boundary/host.h"
#include "plugins/nccl/booleans.h"

namespace plait::nccl {
namespace {

using namespace plait::plugin;

struct NumericType {
  plait_type plait;
  ncclDataType_t nccl;
  // The bits of 1.0 and the smallest normal number, if NCCL is to scale this type.
  uint64_t one = 0;
  double smallest_normal = 0;
};

constexpr auto kNumericTypes = std::to_array<NumericType>({
    {PLAIT_BOOL, ncclUint8},
    {PLAIT_INT8, ncclInt8},
    {PLAIT_UINT8, ncclUint8},
    {PLAIT_INT32, ncclInt32},
    {PLAIT_UINT32, ncclUint32},
    {PLAIT_INT64, ncclInt64},
    {PLAIT_UINT64, ncclUint64},
    {PLAIT_FLOAT16, ncclFloat16, 0x3c00, 0x1p-14},
    {PLAIT_BFLOAT16, ncclBfloat16, 0x3f80, 0x1p-126},
    {PLAIT_FLOAT32, ncclFloat32, 0x3f800000, 0x1p-126},
    {PLAIT_FLOAT64, ncclFloat64, 0x3ff0000000000000, 0x1p-1022},
    {PLAIT_FLOAT8_E4M3, ncclFloat8e4m3},
    {PLAIT_FLOAT8_E5M2, ncclFloat8e5m2},
});

std::optional<NumericType> NumericTypeOf(plait_type type) {
  const auto found = std::ranges::find(kNumericTypes, type, &NumericType::plait);
  return found != kNumericTypes.end() ? std::optional(*found) : std::nullopt;
}

double FactorOf(const plait_task& task, int ranks) {
  return task.reduction == PLAIT_AVERAGE ? task.scale / ranks : task.scale;
}

// Empty if NCCL lacks the reduction.
std::optional<ncclRedOp_t> PlainReduction(const plait_task& task, int ranks) {
  const plait_reduction reduction = task.reduction;
  if (task.type == PLAIT_BOOL) {
    if (reduction == PLAIT_BIT_XOR) return std::nullopt;
    const bool any = reduction == PLAIT_SUM || reduction == PLAIT_MAX || reduction == PLAIT_BIT_OR;
    return any ? ncclMax : ncclMin;
  }
  switch (reduction) {
    case PLAIT_SUM:
      return ncclSum;
    case PLAIT_PRODUCT:
      return ncclProd;
    case PLAIT_MIN:
      return ncclMin;
    case PLAIT_MAX:
      return ncclMax;
    case PLAIT_AVERAGE:
      return ranks > 1 ? ncclAvg : ncclSum;
    default:
      return std::nullopt;
  }
}

// With one rank, NCCL before 2.29.7 leaves out the last elements when it has to multiply.
bool Reduces(const plait_task& task, const Ranks& ranks) {
  const std::optional<NumericType> number = NumericTypeOf(task.type);
  const bool is_float8 = task.type == PLAIT_FLOAT8_E4M3 || task.type == PLAIT_FLOAT8_E5M2;
  if (!number || !PlainReduction(task, ranks.count) || (is_float8 && !ranks.reduce_float8)) {
    return false;
  }
  if (task.scale == 1) return true;
  const bool sums = task.reduction == PLAIT_SUM || task.reduction == PLAIT_AVERAGE;
  if (ranks.count == 1 || !sums || number->one == 0) return false;
  // NCCL multiplies each input, in its own type. That must not overflow or lose the factor's bits.
  const double factor = std::abs(FactorOf(task, std::max(ranks.count, 1)));
  return factor >= number->smallest_normal && factor <= 1;
}

ncclRedOp_t MakeScaledSum(const plait_task& task, const NumericType& number, ncclComm_t comm,
                          int ranks) {
  uint64_t factor = number.one;
  void* const at = &factor;
  host->reduce_kernel(task.type, PLAIT_SUM)(&at, 1, &at, 1, 1, 1, FactorOf(task, ranks));
  ncclRedOp_t made{};
  Check(lib.ncclRedOpCreatePreMulSum(&made, at, number.nccl, ncclScalarHostImmediate, comm),
        "make a scaled sum");
  return made;
}

// NCCL has no uneven reduce-scatter, so each block is reduced to its owner.
void ReduceEachBlock(const plait_task& task, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                     const Communicator& communicator) {
  for (int owner = 0; owner < communicator.ranks().count; ++owner) {
    if (task.input_counts[owner] == 0) continue;
    const void* const block =
        static_cast<const char*>(task.input) + task.input_offsets[owner] * task.element_bytes;
    Check(lib.ncclReduce(block, owner == communicator.rank() ? task.output : nullptr,
                         task.input_counts[owner], type, op, owner, comm, StreamOf(task.stream)),
          "start a reduction");
  }
}

// Adds to `made` any reduction that is to be destroyed after the group.
void Reduce(const plait_task& task, ncclComm_t comm, const Communicator& communicator,
            std::vector<ncclRedOp_t>& made) {
  const NumericType number = NumericTypeOf(task.type).value_or(NumericType{});
  const int ranks = communicator.ranks().count;
  auto* const stream = StreamOf(task.stream);
  const ncclRedOp_t op = task.scale != 1
                             ? made.emplace_back(MakeScaledSum(task, number, comm, ranks))
                             : PlainReduction(task, ranks).value_or(ncclSum);
  if (task.kind == PLAIT_REDUCE_SCATTERV) {
    return ReduceEachBlock(task, number.nccl, op, comm, communicator);
  }
  const auto call = task.kind == PLAIT_ALLREDUCE ? lib.ncclAllReduce : lib.ncclReduceScatter;
  Check(task.kind == PLAIT_REDUCE
            ? lib.ncclReduce(task.input, task.output, task.count, number.nccl, op, task.peer, comm,
                             stream)
            : call(task.input, task.output, task.count, number.nccl, op, comm, stream),
        "start a reduction");
}

// As bytes, so that any type and alignment will do.
ncclResult_t Move(const plait_task& task, ncclComm_t comm) {
  auto* const stream = StreamOf(task.stream);
  const size_t bytes = BytesOf(task);
  switch (task.kind) {
    case PLAIT_SEND:
      return lib.ncclSend(task.input, bytes, ncclUint8, task.peer, comm, stream);
    case PLAIT_RECV:
      return lib.ncclRecv(task.output, bytes, ncclUint8, task.peer, comm, stream);
    case PLAIT_ALLGATHER:
      return lib.ncclAllGather(task.input, task.output, bytes, ncclUint8, comm, stream);
    case PLAIT_ALLTOALL:
      return lib.alltoall(task.input, task.output, bytes, ncclUint8, comm, stream);
    case PLAIT_GATHER:
      return lib.gather(task.input, task.output, bytes, ncclUint8, task.peer, comm, stream);
    case PLAIT_SCATTER:
      return lib.scatter(task.input, task.output, bytes, ncclUint8, task.peer, comm, stream);
    default:
      return lib.ncclBroadcast(task.input, task.output, bytes, ncclUint8, task.peer, comm, stream);
  }
}

bool IsReduction(plait_kind kind) {
  return kind == PLAIT_ALLREDUCE || kind == PLAIT_REDUCE || kind == PLAIT_REDUCE_SCATTER ||
         kind == PLAIT_REDUCE_SCATTERV;
}

template <typename Calls>
void InGroup(Calls calls) {
  Check(lib.ncclGroupStart(), "start a group");
  try {
    calls();
  } catch (...) {
    // Or the thread's next calls would join this group.
    lib.ncclGroupEnd();
    throw;
  }
  Check(lib.ncclGroupEnd(), "start the group's calls");
}

}  // namespace

bool Supports(const plait_task& task, const Ranks& ranks) {
  switch (task.kind) {
    case PLAIT_BROADCAST:
    case PLAIT_ALLGATHER:
      return true;
    case PLAIT_ALLTOALL:
      return ranks.count == 0 || lib.alltoall != nullptr;
    case PLAIT_GATHER:
      return ranks.count == 0 || lib.gather != nullptr;
    case PLAIT_SCATTER:
      return ranks.count == 0 || lib.scatter != nullptr;
    default:
      return IsReduction(task.kind) && Reduces(task, ranks);
  }
}

void Call(Tasks tasks, Communicator& communicator) {
  for (const plait_task* task : tasks) StreamOf(task->stream);
  communicator.Use([&](ncclComm_t comm) {
    std::vector<ncclRedOp_t> made;
    InGroup([&] {
      for (const plait_task* task : tasks) {
        if (IsReduction(task->kind)) {
          Reduce(*task, comm, communicator, made);
        } else {
          Check(Move(*task, comm), "take a call of the group");
        }
      }
    });
    for (const ncclRedOp_t op : made) lib.ncclRedOpDestroy(op, comm);
  });
  for (const plait_task* task : tasks) {
    if (task->type != PLAIT_BOOL || !IsReduction(task->kind) || task->output == nullptr) continue;
    NormalizeBools(task->output, task->count, StreamOf(task->stream));
  }
}

void ConnectBothWays(Communicator& communicator, CUstream stream) {
  const int peer = 1 - communicator.rank();
  communicator.Use([&](ncclComm_t comm) {
    InGroup([&] {
      Check(lib.ncclSend(nullptr, 0, ncclUint8, peer, comm, stream), "connect to its peer");
      Check(lib.ncclRecv(nullptr, 0, ncclUint8, peer, comm, stream), "connect to its peer");
    });
  });
}

}  // namespace plait::nccl
