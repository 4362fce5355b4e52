// The kernels, in the compiler's portable vector notation. The build compiles this file once for
// each instruction set, and names its two exported functions.
#include <type_traits>

#include "core/kernels/codecs.h"
#include "core/operation/traits.h"
#include "core/transport/shm_extension.h"
#include "plait/plugin.h"

namespace plait::core {
namespace {

template <plait_reduction Reduction, typename V>
V Combine(V a, V b) {
  if constexpr (Reduction == PLAIT_SUM || Reduction == PLAIT_AVERAGE) return a + b;
  if constexpr (Reduction == PLAIT_PRODUCT) return a * b;
  // NOLINTBEGIN(misc-redundant-expression): b != b finds NaN.
  if constexpr (Reduction == PLAIT_MIN) return ((b < a) | (b != b)) ? b : a;
  if constexpr (Reduction == PLAIT_MAX) return ((b > a) | (b != b)) ? b : a;
  // NOLINTEND(misc-redundant-expression)
  if constexpr (Reduction == PLAIT_BIT_AND) return a & b;
  if constexpr (Reduction == PLAIT_BIT_OR) return a | b;
  if constexpr (Reduction == PLAIT_BIT_XOR) return a ^ b;
}

constexpr uint64_t kLineBytes = 64;
// A processor's own prefetching stops at each page's end.
constexpr uint64_t kBytesAhead = 2048;

// A cache line that is read before it is written costs a second trip to the core that had it.
[[gnu::always_inline]] inline void PrefetchForWrite(const char* line) {
#ifdef __x86_64__
  // The builtin would fetch it only for reading, unless the build named a processor.
  asm volatile("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Calls `step` for each vector, and `fetch` well before that for each line. It fetches nothing
// beyond `bytes`, which may be another core's to write.
template <typename Fetch, typename Step>
[[gnu::always_inline]] inline void Sweep(uint64_t bytes, Fetch fetch, Step step) {
  uint64_t at = 0;
  for (uint64_t ahead = 0; ahead < bytes; ahead += kLineBytes) {
    fetch(ahead);
    if (ahead < kBytesAhead) continue;
#pragma GCC unroll 2
    for (uint64_t within = 0; within < kLineBytes; within += kWidth) step(at + within);
    at += kLineBytes;
  }
  for (; at < bytes; at += kWidth) step(at);
}

// Signed integers are added and multiplied in unsigned lanes, where wrapping is defined.
template <typename Codec, plait_reduction Reduction, bool Signed = false>
struct Kernel {
  using Scalar = Codec::Scalar;
  using Lanes = Vector<Scalar>;

  static Lanes Finish(Lanes value, uint32_t divisor, double scale) {
    if constexpr (std::is_floating_point_v<Scalar>) {
      if (divisor != 1) value /= static_cast<Scalar>(divisor);
      if (scale != 1) value *= static_cast<Scalar>(scale);
    } else if constexpr (Reduction == PLAIT_AVERAGE) {
      using Wide = std::conditional_t<Signed, int64_t, uint64_t>;
      using Lane = std::conditional_t<Signed, std::make_signed_t<Scalar>, Scalar>;
      for (size_t lane = 0; lane < kWidth / sizeof(Scalar); ++lane) {
        value[lane] = static_cast<Wide>(static_cast<Lane>(value[lane])) / Wide{divisor};
      }
    }
    return value;
  }

  // Reduces one vector's worth. `source(i)` gives its address in input i.
  template <typename Source>
  [[gnu::always_inline]] static Words Step(Source source, uint32_t inputs, bool finishes,
                                           uint32_t divisor, double scale) {
    Lanes parts[Codec::kParts];
    const char* from = source(0);
#pragma GCC unroll 2
    for (int part = 0; part < Codec::kParts; ++part) parts[part] = Codec::Decode(from, part);
    for (uint32_t input = 1; input < inputs; ++input) {
      from = source(input);
#pragma GCC unroll 2
      for (int part = 0; part < Codec::kParts; ++part) {
        parts[part] = Combine<Reduction>(parts[part], Codec::Decode(from, part));
      }
    }
    if (finishes) [[unlikely]] {
#pragma GCC unroll 2
      for (Lanes& part : parts) part = Finish(part, divisor, scale);
    }
    return Codec::Encode(parts);
  }

  static void Run(const void* const* inputs, uint32_t input_count, void* const* outputs,
                  uint32_t output_count, uint64_t count, uint32_t divisor, double scale) {
    const auto in = [&](uint32_t index) { return static_cast<const char*>(inputs[index]); };
    const auto out = [&](uint32_t index) { return static_cast<char*>(outputs[index]); };
    const uint64_t bytes = count * Codec::kBytes;
    const uint64_t whole = bytes - bytes % kWidth;
    const bool finishes = divisor != 1 || scale != 1;
    if (input_count == 2 && output_count <= 2) {
      // The common case, with its pointers in registers.
      const char* const a = in(0);
      const char* const b = in(1);
      char* const first = out(0);
      char* const second = out(output_count - 1);
      const bool overwrites_both = (first == a && second == b) || (first == b && second == a);
      const auto fetch = [=](uint64_t at) {
        PrefetchForWrite(first + at);
        PrefetchForWrite(second + at);
        if (overwrites_both) return;
        __builtin_prefetch(a + at);
        __builtin_prefetch(b + at);
      };
      Sweep(whole, fetch, [=](uint64_t at) __attribute__((always_inline)) {
        const auto source = [=](uint32_t i) { return (i == 0 ? a : b) + at; };
        const Words result = Step(source, 2, finishes, divisor, scale);
        StoreBits(first + at, result);
        StoreBits(second + at, result);
      });
    } else {
      const auto fetch = [&](uint64_t at) {
        for (uint32_t i = 0; i < output_count; ++i) PrefetchForWrite(out(i) + at);
        for (uint32_t i = 0; i < input_count; ++i) __builtin_prefetch(in(i) + at);
      };
      Sweep(whole, fetch, [&](uint64_t at) __attribute__((always_inline)) {
        const auto source = [&](uint32_t i) { return in(i) + at; };
        const Words result = Step(source, input_count, finishes, divisor, scale);
        for (uint32_t i = 0; i < output_count; ++i) StoreBits(out(i) + at, result);
      });
    }
    if (whole == bytes) return;
    char padded[kWidth] = {};
    const auto pad = [&](uint32_t i) {
      return static_cast<const char*>(__builtin_memcpy(padded, in(i) + whole, bytes - whole));
    };
    const Words result = Step(pad, input_count, finishes, divisor, scale);
    for (uint32_t i = 0; i < output_count; ++i) {
      __builtin_memcpy(out(i) + whole, &result, bytes - whole);
    }
  }
};

// See ShmHost::WideKernel. It works on a vector of floats at a time, in the elements' order.
template <typename Codec, plait_reduction Reduction>
struct WideKernel {
  static constexpr uint64_t kLanes = kWidth / sizeof(float);
  using Elements =
      Vector<std::conditional_t<Codec::kBytes == 1, uint8_t, uint16_t>, kLanes * Codec::kBytes>;

  [[gnu::always_inline]] static Floats Widen(const char* from) {
    if constexpr (!Codec::kInterleaved) return Codec::Decode(from, 0);
    const Words words = __builtin_convertvector(LoadBits<Elements>(from), Words);
    return Codec::Decode(reinterpret_cast<const char*>(&words), 0);
  }
  [[gnu::always_inline]] static Elements Round(Floats value) {
    const Floats parts[Codec::kParts] = {value};
    const Words words = Codec::Encode(parts);
    if constexpr (Codec::kInterleaved) return __builtin_convertvector(words, Elements);
    return LoadBits<Elements>(reinterpret_cast<const char*>(&words));
  }

  static void Run(const void* const* inputs, uint32_t input_count, uint32_t partials, void* output,
                  bool last, uint64_t count, uint32_t divisor, double scale) {
    const auto step = [=](uint64_t at, uint64_t lanes) __attribute__((always_inline)) {
      const auto load = [=](uint32_t input) __attribute__((always_inline)) {
        const bool is_partial = (partials >> input & 1) != 0;
        const uint64_t size = is_partial ? sizeof(float) : Codec::kBytes;
        const char* from = static_cast<const char*>(inputs[input]) + at * size;
        char padded[kWidth] = {};
        if (lanes < kLanes) from = static_cast<char*>(__builtin_memcpy(padded, from, lanes * size));
        return is_partial ? LoadBits<Floats>(from) : Widen(from);
      };
      Floats value = load(0);
      for (uint32_t i = 1; i < input_count; ++i) value = Combine<Reduction>(value, load(i));
      const auto store = [=](auto result, uint64_t size) __attribute__((always_inline)) {
        __builtin_memcpy(static_cast<char*>(output) + at * size, &result, lanes * size);
      };
      if (!last) return store(value, sizeof(float));
      store(Round(Kernel<Codec, Reduction>::Finish(value, divisor, scale)), Codec::kBytes);
    };
    uint64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) step(at, kLanes);
    if (at < count) step(at, count - at);
  }
};

template <typename Codec>
ShmHost::WideKernel Wide(plait_reduction reduction) {
  switch (reduction) {
    case PLAIT_SUM:
    case PLAIT_AVERAGE:
      return WideKernel<Codec, PLAIT_SUM>::Run;
    case PLAIT_PRODUCT:
      return WideKernel<Codec, PLAIT_PRODUCT>::Run;
    default:
      return nullptr;  // A minimum or maximum is exact in its own type.
  }
}

template <typename Codec>
plait_reduce_kernel Bitwise(plait_reduction reduction) {
  switch (reduction) {
    case PLAIT_BIT_AND:
      return Kernel<Codec, PLAIT_BIT_AND>::Run;
    case PLAIT_BIT_OR:
      return Kernel<Codec, PLAIT_BIT_OR>::Run;
    case PLAIT_BIT_XOR:
      return Kernel<Codec, PLAIT_BIT_XOR>::Run;
    default:
      return nullptr;
  }
}

// `Wrapping` is the codec for arithmetic, and `Ordered` the one for comparisons.
template <typename Wrapping, typename Ordered = Wrapping>
plait_reduce_kernel Numeric(plait_reduction reduction) {
  constexpr bool kFloat = std::is_floating_point_v<typename Ordered::Scalar>;
  constexpr bool kSigned = !std::is_same_v<Wrapping, Ordered>;
  switch (reduction) {
    case PLAIT_SUM:
      return Kernel<Wrapping, PLAIT_SUM>::Run;
    case PLAIT_PRODUCT:
      return Kernel<Wrapping, PLAIT_PRODUCT>::Run;
    case PLAIT_MIN:
      return Kernel<Ordered, PLAIT_MIN>::Run;
    case PLAIT_MAX:
      return Kernel<Ordered, PLAIT_MAX>::Run;
    case PLAIT_AVERAGE:
      return Kernel<Wrapping, (kFloat ? PLAIT_SUM : PLAIT_AVERAGE), kSigned>::Run;
    default:
      if constexpr (!kFloat) return Bitwise<Wrapping>(reduction);
      return nullptr;
  }
}

template <typename T>
plait_reduce_kernel Integer(plait_reduction reduction) {
  return Numeric<Plain<std::make_unsigned_t<T>>, Plain<T>>(reduction);
}

plait_reduce_kernel Logical(plait_reduction reduction) {
  if (reduction == PLAIT_SUM || reduction == PLAIT_MAX) return Bitwise<Bool>(PLAIT_BIT_OR);
  if (reduction == PLAIT_PRODUCT || reduction == PLAIT_MIN) return Bitwise<Bool>(PLAIT_BIT_AND);
  return Bitwise<Bool>(reduction);
}

// Indexed by plait_type.
constexpr plait_reduce_kernel (*kByType[])(plait_reduction) = {
    Bitwise<Plain<uint8_t>>, Logical,
    Integer<int8_t>,         Integer<uint8_t>,
    Integer<int16_t>,        Integer<uint16_t>,
    Integer<int32_t>,        Integer<uint32_t>,
    Integer<int64_t>,        Integer<uint64_t>,
    Numeric<Float16>,        Numeric<BFloat16>,
    Numeric<Plain<float>>,   Numeric<Plain<double>>,
    Numeric<Float8E4M3>,     Numeric<Float8E5M2>,
};
static_assert(std::size(kByType) == kTypes.size());

}  // namespace

// NOLINTNEXTLINE(misc-use-internal-linkage): declared in kernels.cc.
plait_reduce_kernel PLAIT_FIND_KERNEL(plait_type type, plait_reduction reduction) {
  return kByType[type](reduction);
}

// NOLINTNEXTLINE(misc-use-internal-linkage): likewise.
ShmHost::WideKernel PLAIT_FIND_WIDE_KERNEL(plait_type type, plait_reduction reduction) {
  switch (type) {
    case PLAIT_FLOAT16:
      return Wide<Float16>(reduction);
    case PLAIT_BFLOAT16:
      return Wide<BFloat16>(reduction);
    case PLAIT_FLOAT8_E4M3:
      return Wide<Float8E4M3>(reduction);
    case PLAIT_FLOAT8_E5M2:
      return Wide<Float8E5M2>(reduction);
    default:
      return nullptr;
  }
}

}  // namespace plait::core
