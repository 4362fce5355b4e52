#include "testing/devices/nccl_kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>

#include "testing/devices/hardware.h"

namespace plait::simulated {
namespace {

using Kind = Operation::Kind;
using Outcome = Wires::Outcome;

struct Bfloat16 {
  Bfloat16() = default;
  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// NCCL saturates, so a result is never infinite.
template <int MantissaBits, uint8_t Largest>
struct Float8 {
  Float8() = default;
  explicit Float8(float value) : bits(std::isnan(value) ? 0x7f : 0) {
    if (std::isnan(value)) return;
    const float magnitude = std::fabs(value);
    for (; bits < Largest; ++bits) {
      const float middle = (ValueOf(bits) + ValueOf(bits + 1)) / 2;
      if (magnitude < middle || (magnitude == middle && bits % 2 == 0)) break;
    }
    if (std::signbit(value)) bits |= 0x80;
  }
  explicit operator float() const {
    return ((bits & 0x80) != 0 ? -1.F : 1.F) * ValueOf(bits & 0x7f);
  }

  static float ValueOf(int code) {
    constexpr int kOne = 1 << MantissaBits;
    constexpr int kLeastExponent = 2 - (1 << (6 - MantissaBits)) - MantissaBits;
    if (code > Largest) return code % kOne == 0 ? INFINITY : NAN;
    const int steps = std::max(code / kOne - 1, 0);
    return std::ldexp(static_cast<float>(code - steps * kOne), kLeastExponent + steps);
  }

  uint8_t bits;
};

// Gives `visit` an element, and the type in which it is computed.
template <typename Visit>
void WithType(ncclDataType_t type, Visit visit) {
  if (type == ncclInt8) visit(int8_t{}, uint64_t{});
  if (type == ncclUint8) visit(uint8_t{}, uint64_t{});
  if (type == ncclInt32) visit(int32_t{}, uint64_t{});
  if (type == ncclUint32) visit(uint32_t{}, uint64_t{});
  if (type == ncclInt64) visit(int64_t{}, uint64_t{});
  if (type == ncclUint64) visit(uint64_t{}, uint64_t{});
  if (type == ncclFloat16) visit(_Float16{}, float{});
  if (type == ncclBfloat16) visit(Bfloat16{}, float{});
  if (type == ncclFloat32) visit(float{}, float{});
  if (type == ncclFloat64) visit(double{}, double{});
  if (type == ncclFloat8e4m3) visit(Float8<3, 0x7e>{}, float{});
  if (type == ncclFloat8e5m2) visit(Float8<2, 0x7b>{}, float{});
}

template <typename T, typename Wide>
T Combine(ncclRedOp_t op, T a, T b) {
  // NOLINTBEGIN(bugprone-signed-char-misuse): they are numbers, which wrap.
  const auto x = static_cast<Wide>(a);
  const auto y = static_cast<Wide>(b);
  // NOLINTEND(bugprone-signed-char-misuse)
  if (op != ncclMin && op != ncclMax) return static_cast<T>(op == ncclProd ? x * y : x + y);
  if constexpr (std::is_integral_v<T>) {
    return op == ncclMin ? std::min(a, b) : std::max(a, b);
  } else {
    return static_cast<T>(op == ncclMin ? std::fmin(x, y) : std::fmax(x, y));
  }
}

// `parts` has `count` elements of each rank.
template <typename T, typename Wide>
void Reduce(const Operation& operation, const std::byte* parts, int ranks, size_t count,
            std::byte* output) {
  const bool multiplies = !std::is_integral_v<T> && (operation.factor || operation.op == ncclAvg);
  auto factor = static_cast<T>(Wide{1} / static_cast<Wide>(ranks));
  if (operation.factor) std::memcpy(static_cast<void*>(&factor), &*operation.factor, sizeof(T));
  const auto input = [&](int rank, size_t index) {
    const T value = reinterpret_cast<const T*>(parts)[rank * count + index];
    return multiplies ? Combine<T, Wide>(ncclProd, value, factor) : value;
  };
  // Reproduces a bug that NCCL had until 2.29.7.
  const size_t written = multiplies && ranks == 1 && count > 4096 ? count / 4096 * 4096 : count;
  for (size_t index = 0; index < written; ++index) {
    T result = input(ranks - 1, index);
    for (int rank = 0; rank + 1 < ranks; ++rank) {
      result = Combine<T, Wide>(operation.op, result, input(rank, index));
    }
    if constexpr (std::is_integral_v<T>) {
      if (operation.op == ncclAvg) result /= static_cast<T>(ranks);
    }
    reinterpret_cast<T*>(output)[index] = result;
  }
}

class Kernel {
 public:
  Kernel(Wires& wires, int device, const Operation& operation)
      : wires_(wires), device_(device), operation_(operation), size_(SizeOf(operation.type)) {}

  void AddP2p(std::vector<Move>& moves) const {
    const bool sends = operation_.kind == Kind::kSend;
    moves.push_back(sends ? Send(operation_.peer, 0, operation_.count)
                          : Recv(operation_.peer, 0, operation_.count));
  }

  Outcome Deliver() const {
    const Kind kind = operation_.kind;
    const size_t count = operation_.count;
    const bool root_gives = kind == Kind::kBroadcast || kind == Kind::kScatter;
    const bool spreads = kind == Kind::kScatter || kind == Kind::kAlltoAll;
    const auto flows = [&](int from, int to) {
      return (!root_gives || from == operation_.peer) &&
             (kind != Kind::kGather || to == operation_.peer);
    };
    std::vector<Move> moves;
    for (int rank = 0; rank < wires_.size(); ++rank) {
      if (flows(wires_.rank(), rank)) {
        moves.push_back(Send(rank, spreads ? rank * count : 0, count));
      }
      if (flows(rank, wires_.rank())) {
        moves.push_back(Recv(rank, root_gives ? 0 : rank * count, count));
      }
    }
    return wires_.Run(moves);
  }

  Outcome ReduceAndSpread() const {
    for (const void* buffer : {operation_.input, static_cast<const void*>(operation_.output)}) {
      if (reinterpret_cast<uintptr_t>(buffer) % size_ != 0) RuleBroken("elements are aligned");
    }
    const int ranks = wires_.size();
    const auto [own_first, own_count] = Share(wires_.rank());
    const auto parts = std::make_unique_for_overwrite<std::byte[]>(own_count * size_ * ranks);
    std::vector<Move> moves;
    for (int rank = 0; rank < ranks; ++rank) {
      moves.push_back(Send(rank, Share(rank).first, Share(rank).second));
      moves.push_back({false, rank, parts.get() + rank * own_count * size_, own_count * size_});
    }
    if (const Outcome outcome = wires_.Run(moves); outcome != Outcome::kDone) return outcome;
    const bool spreads = operation_.kind == Kind::kAllReduce;
    std::byte* const result = Recv(0, spreads ? own_first : 0, own_count).data;
    WithType(operation_.type, [&, count = own_count]<typename T, typename Wide>(T, Wide) {
      Reduce<T, Wide>(operation_, parts.get(), ranks, count, result);
    });
    moves.clear();
    for (int rank = 0; spreads && rank < ranks; ++rank) {
      if (rank == wires_.rank()) continue;
      moves.push_back({true, rank, result, own_count * size_});
      moves.push_back(Recv(rank, Share(rank).first, Share(rank).second));
    }
    return wires_.Run(moves);
  }

 private:
  // The first element of the input that a rank reduces, and how many.
  std::pair<size_t, size_t> Share(size_t rank) const {
    const size_t count = operation_.count;
    if (operation_.kind == Kind::kReduceScatter) return {rank * count, count};
    if (operation_.kind == Kind::kReduce) {
      return {0, std::cmp_equal(rank, operation_.peer) ? count : 0};
    }
    const size_t first = count * rank / wires_.size();
    return {first, count * (rank + 1) / wires_.size() - first};
  }
  Move At(bool sends, int peer, const void* buffer, size_t first, size_t count) const {
    const auto* const start =
        count == 0 ? nullptr : static_cast<const std::byte*>(buffer) + first * size_;
    return {sends, peer, Reach(start, count * size_, device_), count * size_};
  }
  Move Send(int peer, size_t first, size_t count) const {
    return At(true, peer, operation_.input, first, count);
  }
  Move Recv(int peer, size_t first, size_t count) const {
    return At(false, peer, operation_.output, first, count);
  }

  Wires& wires_;
  int device_;
  const Operation& operation_;
  size_t size_;
};

}  // namespace

size_t SizeOf(ncclDataType_t type) {
  size_t size = 0;
  WithType(type, [&](auto element, auto /*wide*/) { size = sizeof(element); });
  return size;
}

Outcome RunKernel(Wires& wires, int device, const std::vector<Operation>& operations) {
  std::vector<Move> p2p_moves;
  for (const Operation& operation : operations) {
    const Kernel kernel(wires, device, operation);
    if (operation.is_p2p()) kernel.AddP2p(p2p_moves);
    // An empty collective waits for nobody.
    if (operation.is_p2p() || operation.count == 0) continue;
    const Outcome outcome = operation.reduces() ? kernel.ReduceAndSpread() : kernel.Deliver();
    // Nothing compares the ranks' collectives, so they just hang.
    if (outcome != Outcome::kDone) return wires.Hang();
  }
  return wires.Run(p2p_moves);
}

}  // namespace plait::simulated
