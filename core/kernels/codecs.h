// How each element type is loaded into vector lanes for arithmetic, and stored again.
//
// This file is compiled once for each instruction set. Everything in it has internal linkage, or
// the linker could pick a copy that the processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace plait::core {
namespace {

#if defined(__AVX512BW__)
constexpr size_t kWidth = 64;
#elif defined(__AVX2__)
constexpr size_t kWidth = 32;
#else
constexpr size_t kWidth = 16;
#endif

template <typename T, size_t Bytes = kWidth>
using Vector [[gnu::vector_size(Bytes)]] = T;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;

template <typename V>
V LoadBits(const char* from) {
  V bits;
  __builtin_memcpy(&bits, from, sizeof(V));
  return bits;
}

template <typename V>
void StoreBits(char* to, V bits) {
  __builtin_memcpy(to, &bits, sizeof(V));
}

// Each codec decodes kWidth bytes into kParts vectors of Scalar, and encodes them again.
template <typename T>
struct Plain {
  using Scalar = T;
  static constexpr size_t kBytes = sizeof(T);
  static constexpr int kParts = 1;
  static Vector<T> Decode(const char* from, int /*part*/) { return LoadBits<Vector<T>>(from); }
  static Words Encode(const Vector<T>* parts) { return __builtin_bit_cast(Words, parts[0]); }
};

struct Bool : Plain<uint8_t> {
  static Vector<uint8_t> Decode(const char* from, int /*part*/) {
    return __builtin_bit_cast(Vector<uint8_t>, LoadBits<Vector<uint8_t>>(from) != 0) & 1;
  }
};

struct Narrow {
  using Scalar = float;
  static constexpr size_t kBytes = 2;
  static constexpr int kParts = 2;
  // Whether the first part is the low bits of each word, and not the first elements.
  static constexpr bool kInterleaved = true;
};

// The even elements are one part and the odd ones the other, which needs no shuffles.
struct BFloat16 : Narrow {
  static Floats Decode(const char* from, int part) {
    const auto pairs = LoadBits<Words>(from);
    return __builtin_bit_cast(Floats, part == 0 ? pairs << 16 : pairs & 0xffff0000);
  }
  // A NaN here came from a bfloat16 or is the default one. Its low bits are zero, so it survives.
  static Words Round(Floats value) {
    const auto bits = __builtin_bit_cast(Words, value);
    return bits + 0x7fff + ((bits >> 16) & 1);
  }
  static Words Encode(const Floats* parts) {
    return (Round(parts[0]) >> 16) | (Round(parts[1]) & 0xffff0000);
  }
};

#if defined(__AVX512BW__)
struct Float16 : Narrow {
  static constexpr bool kInterleaved = false;
  // The masked forms, since g++ 12 warns about an undefined operand inside the plain ones.
  static Floats Decode(const char* from, int part) {
    return _mm512_maskz_cvtph_ps(0xffff, LoadBits<__m256i>(from + part * kWidth / 2));
  }
  static Words Encode(const Floats* parts) {
    const __m256i low = _mm512_maskz_cvtps_ph(0xffff, parts[0], _MM_FROUND_TO_NEAREST_INT);
    const __m256i high = _mm512_maskz_cvtps_ph(0xffff, parts[1], _MM_FROUND_TO_NEAREST_INT);
    return __builtin_bit_cast(Words, __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7));
  }
};
#elif defined(__AVX2__)
struct Float16 : Narrow {
  static constexpr bool kInterleaved = false;
  static Floats Decode(const char* from, int part) {
    return _mm256_cvtph_ps(LoadBits<__m128i>(from + part * kWidth / 2));
  }
  static Words Encode(const Floats* parts) {
    return __builtin_bit_cast(
        Words, _mm256_set_m128i(_mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT)));
  }
};
#else
// Adding a half to a subnormal float16 puts its bits at the bottom of a float32, rounded.
struct Float16 : Narrow {
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kOneHalf = 0x3f000000;

  static Floats Decode(const char* from, int part) {
    const Words half = (LoadBits<Words>(from) >> (16 * part)) & 0xffff;
    const Words magnitude = half & 0x7fff;
    const Floats subnormal = __builtin_bit_cast(Floats, magnitude | kOneHalf) - 0.5F;
    Words bits = (magnitude << 13) + kRebias;
    bits = magnitude >= 0x7c00 ? bits + kRebias : bits;
    bits = magnitude < 0x400 ? __builtin_bit_cast(Words, subnormal) : bits;
    return __builtin_bit_cast(Floats, bits | ((half & 0x8000) << 16));
  }
  static Words Round(Floats value) {
    const auto bits = __builtin_bit_cast(Words, value);
    const Words magnitude = bits & 0x7fffffff;
    const Floats subnormal = __builtin_bit_cast(Floats, magnitude) + 0.5F;
    Words half = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    half = magnitude < 0x38800000 ? __builtin_bit_cast(Words, subnormal) - kOneHalf : half;
    half = magnitude >= 0x47800000 ? Words{} + 0x7c00 : half;
    half = magnitude > 0x7f800000 ? ((magnitude >> 13) & 0x3ff) | 0x7e00 : half;
    return half | ((bits >> 16) & 0x8000);
  }
  static Words Encode(const Floats* parts) { return Round(parts[0]) | (Round(parts[1]) << 16); }
};
#endif

// Each byte of a word is in a part of its own. `Largest` is the code of the largest finite value.
template <int MantissaBits, uint32_t Largest>
struct Float8 {
  using Scalar = float;
  static constexpr size_t kBytes = 1;
  static constexpr int kParts = 4;
  static constexpr bool kInterleaved = true;
  static constexpr uint32_t kBias = (1 << (6 - MantissaBits)) - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr int kShift = 23 - MantissaBits;
  // Adding this power of two to a subnormal number puts its bits at the bottom of a float32.
  static constexpr uint32_t kMagic = kRebias + ((kShift + 1) << 23);
  static constexpr uint32_t kNan = 0x7f;

  static Floats Decode(const char* from, int part) {
    const Words code = (LoadBits<Words>(from) >> (8 * part)) & 0xff;
    const Words magnitude = code & 0x7f;
    const Floats subnormal =
        __builtin_bit_cast(Floats, magnitude | kMagic) - __builtin_bit_cast(float, kMagic);
    Words bits = (magnitude << kShift) + kRebias;
    bits = magnitude > Largest ? bits | 0x7f800000 : bits;
    bits = magnitude < (1 << MantissaBits) ? __builtin_bit_cast(Words, subnormal) : bits;
    return __builtin_bit_cast(Floats, bits | ((code & 0x80) << 24));
  }
  static Words Round(Floats value) {
    const auto bits = __builtin_bit_cast(Words, value);
    const Words magnitude = bits & 0x7fffffff;
    const Floats subnormal =
        __builtin_bit_cast(Floats, magnitude) + __builtin_bit_cast(float, kMagic);
    Words code =
        (magnitude - kRebias + (1 << (kShift - 1)) - 1 + ((magnitude >> kShift) & 1)) >> kShift;
    code = magnitude < kRebias + (1 << 23) ? __builtin_bit_cast(Words, subnormal) - kMagic : code;
    code = code > Largest ? Words{} + Largest : code;
    code = magnitude > 0x7f800000 ? Words{} + kNan : code;
    return code | ((bits >> 24) & 0x80);
  }
  static Words Encode(const Floats* parts) {
    return Round(parts[0]) | (Round(parts[1]) << 8) | (Round(parts[2]) << 16) |
           (Round(parts[3]) << 24);
  }
};

using Float8E4M3 = Float8<3, 0x7e>;
using Float8E5M2 = Float8<2, 0x7b>;

}  // namespace
}  // namespace plait::core
