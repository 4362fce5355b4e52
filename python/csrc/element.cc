#include "python/csrc/element.h"

#include <array>
#include <bit>
#include <string_view>

#include "python/csrc/interpreter.h"

namespace plait::python {
namespace {

using dlpack::Code;

constexpr bool kLittleEndian = std::endian::native == std::endian::little;

bool IsNativeOrder(char mark) {
  return mark == '@' || mark == '=' || mark == '^' || mark == (kLittleEndian ? '<' : '>');
}

// PLAIT_BYTE if there is none.
plait_type NumberType(Code code, uint64_t bytes) {
  if (!std::has_single_bit(bytes) || bytes > 8) return PLAIT_BYTE;
  const int power = std::countr_zero(bytes);
  switch (code) {
    case Code::kInt:
      return std::array{PLAIT_INT8, PLAIT_INT16, PLAIT_INT32, PLAIT_INT64}[power];
    case Code::kUInt:
      return std::array{PLAIT_UINT8, PLAIT_UINT16, PLAIT_UINT32, PLAIT_UINT64}[power];
    case Code::kFloat:
      return std::array{PLAIT_BYTE, PLAIT_FLOAT16, PLAIT_FLOAT32, PLAIT_FLOAT64}[power];
    case Code::kBfloat:
      return bytes == 2 ? PLAIT_BFLOAT16 : PLAIT_BYTE;
    case Code::kFloat8E4M3:
      return bytes == 1 ? PLAIT_FLOAT8_E4M3 : PLAIT_BYTE;
    case Code::kFloat8E5M2:
      return bytes == 1 ? PLAIT_FLOAT8_E5M2 : PLAIT_BYTE;
    case Code::kBool:
      return bytes == 1 ? PLAIT_BOOL : PLAIT_BYTE;
    default:
      return PLAIT_BYTE;
  }
}

Element Number(Code code, uint64_t bytes) {
  if (code == Code::kComplex) return {NumberType(Code::kFloat, bytes / 2), 2, bytes};
  return {NumberType(code, bytes), 1, bytes};
}

// The family of a format of the struct module. Its size is not read from the letter, since
// exporters disagree about that.
Code CodeOf(std::string_view format) {
  if (format.size() != 1) {
    return format == "Ze" || format == "Zf" || format == "Zd" ? Code::kComplex : Code::kHandle;
  }
  // clang-format off
  switch (format[0]) {
    case 'b': case 'h': case 'i': case 'l': case 'q': case 'n': return Code::kInt;
    case 'B': case 'H': case 'I': case 'L': case 'Q': case 'N': case 'c': return Code::kUInt;
    case 'e': case 'f': case 'd': return Code::kFloat;
    case 'F': case 'D': return Code::kComplex;
    case '?': return Code::kBool;
    default: return Code::kHandle;
  }
  // clang-format on
}

// Without what NumPy varies with an array's alignment: the marks of byte order, and 'l' for 'q'.
std::string OpaqueFormat(std::string_view format) {
  std::string plain;
  bool in_field_name = false;
  for (const char each : format) {
    in_field_name ^= each == ':';
    if (in_field_name) {
      plain += each;
    } else if (each == 'O') {
      Fail("the array holds Python objects, which mean nothing in another process; ",
           "convert it to numbers, or pickle it");
    } else if (!IsNativeOrder(each)) {
      if (each == '<' || each == '>' || each == '!') {
        Fail("the array is not in this machine's byte order; ",
             "convert it, as with x.astype(x.dtype.newbyteorder(\"=\"))");
      }
      plain += each == 'l' ? 'q' : each == 'L' ? 'Q' : each;
    }
  }
  return plain;
}

}  // namespace

Element Element::FromFormat(const char* format, uint64_t bytes) {
  const std::string_view text = format == nullptr ? "B" : format + (IsNativeOrder(*format) ? 1 : 0);
  // ctypes calls a union "B", whatever its size.
  if (text != "B" || bytes == 1) {
    if (Element number = Number(CodeOf(text), bytes); !number.opaque()) return number;
  }
  return {PLAIT_BYTE, bytes, bytes, OpaqueFormat(text)};
}

Element Element::FromDlpack(dlpack::DataType type) {
  const uint64_t bits = uint64_t{type.bits} * type.lanes;
  if (bits % 8 != 0) Fail("the array's elements have ", bits, " bits; view it as whole bytes");
  if (type.lanes == 1) {
    if (Element number = Number(type.code, bits / 8); !number.opaque()) return number;
  }
  return {PLAIT_BYTE, bits / 8, bits / 8,
          Cat("DLPack's type ", static_cast<int>(type.code), " of ", bits, " bits")};
}

std::string Element::name() const {
  if (opaque()) return Cat("\"", format, "\"");
  return complex() ? Cat("complex", bytes * 8) : plait_name_format(PLAIT_TYPES, type);
}

}  // namespace plait::python
