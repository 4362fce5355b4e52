#include "core/operation/validate.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/operation/task.h"
#include "core/operation/traits.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

// Above any address space, and low enough that sums of a few cannot overflow.
constexpr uint64_t kMaxBytes = uint64_t{1} << 56;

// By value, so that the checks that pass need not put their operands in memory.
template <plait_status Status = PLAIT_ERROR_INVALID, typename... Parts>
// NOLINTNEXTLINE(performance-unnecessary-value-param)
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(Parts... parts) {
  Fail(Status, parts...);
}

void RequireUnset(bool set, const char* field) {
  if (set) Refuse(field, " is set, but this operation takes none; leave it zero");
}

void CheckPeer(const plait_op& op, const KindTraits& kind, const GroupInfo& group) {
  if (!kind.rooted() && !kind.point_to_point()) return RequireUnset(op.peer != 0, "peer");
  if (op.kind == PLAIT_RECV && op.peer == PLAIT_ANY_SOURCE) {
    if ((group.capabilities & PLAIT_CAPABILITY_ANY_SOURCE) == 0) {
      Refuse<PLAIT_ERROR_UNSUPPORTED>(
          "the backend lacks the any_source capability; name the source");
    }
    if (group.size == 1) Refuse("any source means any other rank, and there is none; name rank 0");
  } else if (op.peer < 0 || op.peer >= group.size) {
    Refuse(kind.rooted() ? "root " : "peer ", op.peer, " is out of range; use a rank from 0 to ",
           group.size - 1);
  }
}

void CheckTag(const plait_op& op, const KindTraits& kind, const GroupInfo& group) {
  if (op.tag == 0) return;
  RequireUnset(!kind.point_to_point(), "tag");
  if ((group.capabilities & PLAIT_CAPABILITY_TAGGED) == 0) {
    Refuse<PLAIT_ERROR_UNSUPPORTED>(
        "tag ", op.tag, " needs the tagged capability, which the backend lacks; use tag 0");
  }
}

void CheckReduction(const plait_op& op, const KindTraits& kind) {
  if (!kind.reduces) {
    RequireUnset(op.reduction != 0, "reduction");
    return RequireUnset(op.scale != nullptr, "scale");
  }
  if (!Has(kReductions, op.reduction)) {
    Refuse("unknown reduction ", op.reduction, "; use a constant such as PLAIT_SUM");
  }
  if (!Applies(op.reduction, op.type)) {
    Refuse(kReductions[op.reduction].name, " does not apply to ", kTypes[op.type].name, "; use ",
           kReductions[op.reduction].bitwise ? "an integer type" : "a numeric type");
  }
  if (op.scale == nullptr) return;
  if (kTypes[op.type].family != Family::kFloat) {
    Refuse("a scale does not apply to ", kTypes[op.type].name, "; use a floating-point type");
  }
  if (!std::isfinite(*op.scale)) Refuse("the scale is ", *op.scale, "; use a finite number");
}

uint64_t ToBytes(uint64_t count, uint64_t bytes_each, const char* what) {
  uint64_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_each, &bytes) || bytes > kMaxBytes) {
    Refuse(what, " ", count, " overflows the address space; give it in elements, not negative");
  }
  return bytes;
}

// One buffer of an operation, in bytes from its start.
struct Extent {
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t own_block = 0;
};

struct Side {
  const char* name;
  Shape shape;
  const uint64_t* counts;
  const uint64_t* offsets;
};

// Copies the counts, then the offsets, to `copy`.
[[gnu::noinline]] Extent MeasureCounted(const Side& side, const plait_op& op,
                                        const GroupInfo& group, uint64_t* copy) {
  if (side.counts == nullptr) {
    Refuse(side.name, "_counts is null; every rank passes a count for each rank");
  }
  const uint64_t element = kTypes[op.type].bytes;
  Extent extent{.begin = kMaxBytes};
  uint64_t packed = 0;
  for (int rank = 0; rank < group.size; ++rank) {
    const uint64_t count = copy[rank] = side.counts[rank];
    const uint64_t offset = copy[group.size + rank] =
        side.offsets != nullptr ? side.offsets[rank] : packed;
    const uint64_t begin = ToBytes(offset, element, "offset");
    const uint64_t bytes = ToBytes(count, element, "count");
    packed += count;
    if (rank == group.rank) extent.own_block = begin;
    if (bytes == 0) continue;
    extent.begin = std::min(extent.begin, begin);
    extent.end = std::max(extent.end, begin + bytes);
  }
  extent.begin = std::min(extent.begin, extent.end);
  if (op.kind != PLAIT_ALLTOALLV && op.count != side.counts[group.rank]) {
    Refuse("count is ", op.count, " but ", side.name, "_counts[", group.rank, "] is ",
           side.counts[group.rank], "; both give this rank's block");
  }
  return extent;
}

Extent Measure(const Side& side, const plait_op& op, const GroupInfo& group, uint64_t* copy) {
  if (side.shape == Shape::kCounted) return MeasureCounted(side, op, group, copy);
  if (side.counts != nullptr || side.offsets != nullptr) {
    Refuse(side.name, "_counts or ", side.name,
           "_offsets is set, but this operation takes none; leave it null");
  }
  const uint64_t element = kTypes[op.type].bytes;
  if (side.shape == Shape::kNone) return {};
  if (side.shape == Shape::kOne) return {.end = ToBytes(op.count, element, "count")};
  return {.end = ToBytes(op.count, element * group.size, "count"),
          .own_block = op.count * element * group.rank};
}

[[gnu::noinline]] void CheckOutputBlocksApart(const plait_task& task, int size) {
  std::vector<int> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (task.output_counts[rank] != 0) ranks.push_back(rank);
  }
  std::ranges::sort(ranks, {}, [&](int rank) { return task.output_offsets[rank]; });
  for (size_t i = 1; i < ranks.size(); ++i) {
    const int before = ranks[i - 1];
    if (task.output_offsets[before] + task.output_counts[before] > task.output_offsets[ranks[i]]) {
      Refuse("the output blocks of ranks ", before, " and ", ranks[i],
             " overlap; correct output_offsets");
    }
  }
}

[[noreturn, gnu::cold, gnu::noinline]] void RefuseOverlap(uintptr_t in, uintptr_t out,
                                                          bool all_to_all) {
  Refuse("input 0x", Hex(in), " and output 0x", Hex(out), " overlap; use separate buffers",
         all_to_all ? "" : ", or run exactly in place");
}

void CheckBuffers(const plait_task& task, const Extent& input, const Extent& output) {
  if (task.input == nullptr && input.end != 0) {
    Refuse("input is null; pass a buffer of ", input.end, " bytes");
  }
  if (task.output == nullptr && output.end != 0) {
    Refuse("output is null; pass a buffer of ", output.end, " bytes");
  }
  const auto in = reinterpret_cast<uintptr_t>(task.input);
  const auto out = reinterpret_cast<uintptr_t>(task.output);
  if (input.end == 0 || output.end == 0 || in + input.end <= out + output.begin ||
      out + output.end <= in + input.begin) {
    return;
  }
  const bool all_to_all = task.kind == PLAIT_ALLTOALL || task.kind == PLAIT_ALLTOALLV;
  if (!all_to_all && in + input.own_block == out + output.own_block) return;
  RefuseOverlap(in, out, all_to_all);
}

// Otherwise, in place, a reduce_scatterv would overwrite input that another rank still needs.
[[gnu::noinline]] void CheckOwnInputBlockApart(const plait_task& task, const GroupInfo& group) {
  const uint64_t own = task.input_offsets[group.rank];
  if (task.count == 0 ||
      static_cast<const char*>(task.input) + own * task.element_bytes != task.output) {
    return;
  }
  for (int rank = 0; rank < group.size; ++rank) {
    const uint64_t begin = task.input_offsets[rank];
    if (rank != group.rank && task.input_counts[rank] != 0 && begin < own + task.count &&
        own < begin + task.input_counts[rank]) {
      Refuse("the input block of rank ", rank, " overlaps the output; correct input_offsets");
    }
  }
}

// Compiled for each kind, which drops most of the checks.
template <plait_kind Kind>
[[gnu::flatten]] void ValidateAs(const plait_op& op, const GroupInfo& group, plait_task& task,
                                 std::vector<uint64_t>& layout) {
  if (!Has(kTypes, op.type)) {
    Refuse("unknown type ", op.type, "; use a constant such as PLAIT_FLOAT32");
  }
  constexpr KindTraits kind = kKinds[Kind];
  CheckPeer(op, kind, group);
  CheckTag(op, kind, group);
  CheckReduction(op, kind);
  RequireUnset(op.reserved != 0, "reserved");
  RequireUnset(op.count != 0 && (Kind == PLAIT_BARRIER || Kind == PLAIT_ALLTOALLV), "count");
  if (op.provider == nullptr && (op.stream != nullptr || op.device != 0)) {
    Refuse("a stream or device is set without a provider; name the memory's provider");
  }

  uint64_t* input_layout = nullptr;
  uint64_t* output_layout = nullptr;
  if (kind.counted()) {
    layout.resize(size_t{4} * group.size);
    if (kind.input == Shape::kCounted) input_layout = layout.data();
    if (kind.output == Shape::kCounted) output_layout = layout.data() + size_t{2} * group.size;
  }
  Extent input =
      Measure({"input", kind.input, op.input_counts, op.input_offsets}, op, group, input_layout);
  Extent output = Measure({"output", kind.output, op.output_counts, op.output_offsets}, op, group,
                          output_layout);
  if (kind.root == Root::kSends && op.peer != group.rank) input = {};
  if (kind.root == Root::kReceives && op.peer != group.rank) output = {};

  // Field by field: g++ clears a whole struct with a string instruction that costs 20 ns.
  task.struct_size = sizeof(plait_task);
  task.kind = Kind;
  task.input = input.end != 0 ? op.input : nullptr;
  task.output = output.end != 0 ? op.output : nullptr;
  task.count = op.count;
  task.type = Kind == PLAIT_BARRIER ? PLAIT_BYTE : op.type;
  task.reduction = op.reduction;
  task.peer = op.peer;
  task.tag = op.tag;
  task.input_counts = input_layout;
  task.input_offsets = input_layout != nullptr ? input_layout + group.size : nullptr;
  task.output_counts = output_layout;
  task.output_offsets = output_layout != nullptr ? output_layout + group.size : nullptr;
  task.scale = op.scale != nullptr ? *op.scale : 1;
  task.provider = op.provider;
  task.stream = op.stream;
  task.device = op.device;
  task.channel = kUserChannel;
  task.element_bytes = kTypes[task.type].bytes;
  task.fingerprint = nullptr;
  task.capture = 0;
  CheckBuffers(task, input, output);
  if (task.output != nullptr && op.output_offsets != nullptr) {
    CheckOutputBlocksApart(task, group.size);
  }
  if (Kind == PLAIT_REDUCE_SCATTERV && op.input_offsets != nullptr) {
    CheckOwnInputBlockApart(task, group);
  }
}

template <size_t... Kinds>
constexpr auto Validators(std::index_sequence<Kinds...> /*unused*/) {
  return std::array{ValidateAs<Kinds>...};
}

}  // namespace

void Validate(const plait_op& op, const GroupInfo& group, plait_task& task,
              std::vector<uint64_t>& layout) {
  static constexpr auto kValidators = Validators(std::make_index_sequence<kKinds.size()>());
  if (!Has(kKinds, op.kind)) {
    Refuse("unknown kind ", op.kind, "; use a constant such as PLAIT_ALLREDUCE");
  }
  kValidators[op.kind](op, group, task, layout);
}

}  // namespace plait::core
