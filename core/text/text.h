// Building and reading the text of messages, names and settings.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "plait/error.hpp"

namespace plait::core {

void Append(std::string& text, std::string_view part);

// `base` is optional.
template <typename T>
  requires std::is_arithmetic_v<T>
[[gnu::noinline]] void Append(std::string& text, T value, auto... base) {
  std::array<char, 32> digits{};
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), +value, base...).ptr);
}

template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::string text;
  (Append(text, parts), ...);
  return text;
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(plait_status status, const Parts&... parts) {
  throw Error(status, Cat(parts...));
}

template <typename Range>
std::string Join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    first = false;
    Append(text, item);
  }
  return text;
}

// In double quotes, with control characters escaped and a very long text cut short.
std::string Quote(std::string_view text);
// "rank 3" or "ranks 0-2, 5". The ranks are in ascending order.
std::string NameRanks(std::span<const int> ranks);
std::string Hex(uint64_t value);

inline std::string_view OrEmpty(const char* text) { return text != nullptr ? text : ""; }
std::string_view Trim(std::string_view text);
// Trimmed and in lower case: the form in which names are compared.
std::string Fold(std::string_view text);
// Trims each part, and drops empty ones.
std::vector<std::string> Split(std::string_view text, char separator);

std::optional<int64_t> ParseInteger(std::string_view text);
uint64_t ParseSize(std::string_view text);

}  // namespace plait::core
