#include "core/text/text.h"

#include <algorithm>
#include <charconv>

namespace plait::core {

void Append(std::string& text, std::string_view part) { text += part; }

std::string Hex(uint64_t value) {
  std::string text;
  Append(text, value, 16);
  return text;
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 300;
  // Not inside a character of UTF-8, which has up to three bytes after its first.
  size_t cut = kLongest;
  while (cut < text.size() && cut > kLongest - 3 && (text[cut] & 0xc0) == 0x80) --cut;
  std::string quoted = "\"";
  for (const unsigned char c : text.substr(0, cut)) {
    if (c < 0x20 || c == 0x7f) {
      quoted += Cat(c < 0x10 ? "\\x0" : "\\x", Hex(c));
    } else {
      quoted += static_cast<char>(c);
    }
  }
  return quoted + (text.size() > kLongest ? "...\"" : "\"");
}

std::string NameRanks(std::span<const int> ranks) {
  std::vector<std::string> runs;
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last < first + 2) last = first;
    runs.push_back(last == first ? Cat(ranks[first]) : Cat(ranks[first], "-", ranks[last]));
    first = last + 1;
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + Join(runs);
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) - first + 1);
}

std::string Fold(std::string_view text) {
  std::string folded(Trim(text));
  for (char& c : folded) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return folded;
}

std::vector<std::string> Split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    const std::string_view part = Trim(text.substr(start, end - start));
    if (!part.empty()) parts.emplace_back(part);
    start = end + 1;
  }
  return parts;
}

std::optional<int64_t> ParseInteger(std::string_view text) {
  text = Trim(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

uint64_t ParseSize(std::string_view text) {
  const std::string folded = Fold(text);
  const size_t digits = std::min(folded.find_first_not_of("0123456789"), folded.size());
  std::string_view unit = Trim(std::string_view(folded).substr(digits));
  int shift = 0;
  if (const size_t power = std::string_view("kmgt").find(unit.substr(0, 1));
      !unit.empty() && power != std::string_view::npos) {
    shift = 10 * static_cast<int>(power + 1);
    unit.remove_prefix(unit.substr(1) == "ib" ? 2 : 1);
  }
  if (digits == 0 || (!unit.empty() && unit != "b")) {
    Fail(PLAIT_ERROR_INVALID, Quote(text),
         " is not a size; write a whole number of bytes, or one with K, M, G or T, as in 64K");
  }
  const std::optional<int64_t> number = ParseInteger(folded.substr(0, digits));
  if (!number || *number > (INT64_MAX >> shift)) {
    Fail(PLAIT_ERROR_INVALID, "the size ", Quote(text), " is too large; keep it below 2^63 bytes");
  }
  return static_cast<uint64_t>(*number) << shift;
}

}  // namespace plait::core
