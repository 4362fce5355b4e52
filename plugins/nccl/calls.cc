#include "plugins/nccl/calls.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "plugins/boundary/host.h"

namespace plait::nccl {
namespace {

using namespace plait::plugin;

struct NumericType {
  plait_type plait;
  ncclDataType_t nccl;
  uint64_t one = 0;            // The bits of 1.0, in a floating-point type.
  double smallest_normal = 0;  // Of a floating-point type.
};

constexpr auto kNumericTypes = std::to_array<NumericType>({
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
});

std::optional<NumericType> NumericTypeOf(plait_type type) {
  const auto found = std::ranges::find(kNumericTypes, type, &NumericType::plait);
  return found != kNumericTypes.end() ? std::optional(*found) : std::nullopt;
}

double FactorOf(const plait_task& task, int ranks) {
  return task.reduction == PLAIT_AVERAGE ? task.scale / ranks : task.scale;
}

// Empty if NCCL lacks the reduction.
std::optional<ncclRedOp_t> PlainReduction(plait_reduction reduction, int ranks) {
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
bool Reduces(const plait_task& task, int ranks) {
  const std::optional<NumericType> number = NumericTypeOf(task.type);
  if (!number || !PlainReduction(task.reduction, ranks)) return false;
  if (task.scale == 1) return true;
  if (ranks < 2 || (task.reduction != PLAIT_SUM && task.reduction != PLAIT_AVERAGE)) return false;
  // NCCL multiplies each input, in its own type. That must not overflow or lose the factor's bits.
  const double factor = std::abs(FactorOf(task, ranks));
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

std::optional<ncclRedOp_t> CallReduction(const plait_task& task, ncclComm_t comm, int ranks) {
  const NumericType number = NumericTypeOf(task.type).value_or(NumericType{});
  auto* const stream = StreamOf(task.stream);
  const bool scaled = task.scale != 1;
  const ncclRedOp_t op =
      scaled ? MakeScaledSum(task, number, comm, ranks) : *PlainReduction(task.reduction, ranks);
  const auto call = task.kind == PLAIT_ALLREDUCE ? lib.ncclAllReduce : lib.ncclReduceScatter;
  Check(task.kind == PLAIT_REDUCE
            ? lib.ncclReduce(task.input, task.output, task.count, number.nccl, op, task.peer, comm,
                             stream)
            : call(task.input, task.output, task.count, number.nccl, op, comm, stream),
        "start a reduction");
  return scaled ? std::optional(op) : std::nullopt;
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
  return kind == PLAIT_ALLREDUCE || kind == PLAIT_REDUCE || kind == PLAIT_REDUCE_SCATTER;
}

}  // namespace

bool Supports(const plait_task& task, int ranks) {
  switch (task.kind) {
    case PLAIT_BROADCAST:
    case PLAIT_ALLGATHER:
      return true;
    case PLAIT_ALLTOALL:
      return ranks == 0 || lib.alltoall != nullptr;
    case PLAIT_GATHER:
      return ranks == 0 || lib.gather != nullptr;
    case PLAIT_SCATTER:
      return ranks == 0 || lib.scatter != nullptr;
    default:
      return IsReduction(task.kind) && Reduces(task, ranks);
  }
}

std::optional<ncclRedOp_t> Call(std::span<const plait_task* const> tasks, ncclComm_t comm,
                                int ranks) {
  for (const plait_task* task : tasks) StreamOf(task->stream);
  if (IsReduction(tasks[0]->kind)) return CallReduction(*tasks[0], comm, ranks);
  Check(lib.ncclGroupStart(), "start a group");
  ncclResult_t result = ncclSuccess;
  for (const plait_task* task : tasks) {
    if (result == ncclSuccess || result == ncclInProgress) result = Move(*task, comm);
  }
  // Even after a failure, or the thread's next calls would join this group.
  const ncclResult_t ended = lib.ncclGroupEnd();
  Check(result, "take a call of the group");
  Check(ended, "start the group's calls");
  return std::nullopt;
}

}  // namespace plait::nccl
