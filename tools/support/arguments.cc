#include "tools/support/arguments.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include <gflags/gflags.h>

namespace plait::tools {
namespace {

constexpr int kMaxLocalRanks = 4096;

std::string Spelling(std::string name) {
  std::ranges::replace(name, '_', '-');
  return (name.size() == 1 ? "-" : "--") + name;
}

[[noreturn]] void PrintHelp(const Usage& usage) {
  std::printf("Usage: %s\n\n%s\n%s", usage.synopsis, usage.description,
              usage.flags.empty() ? "" : "\n");
  for (const char* name : usage.flags) {
    const gflags::CommandLineFlagInfo flag = gflags::GetCommandLineFlagInfoOrDie(name);
    const bool plain = flag.type == "bool" || flag.default_value.empty();
    std::printf("  %-13s %s%s\n", Spelling(name).c_str(), flag.description.c_str(),
                plain ? "" : (" Default: " + flag.default_value + ".").c_str());
  }
  std::exit(0);
}

[[noreturn]] void Misuse(const std::string& problem, const Usage& usage) {
  throw CannotRun(problem + "\nUsage: " + usage.synopsis);
}

// gflags' own parser would take any command's flags, and exit with the code of a failed test.
// Returns how many of the arguments it used.
size_t SetFlag(std::span<char* const> arguments, const Usage& usage) {
  const std::string_view argument = arguments[0];
  const size_t equals = argument.find('=');
  std::string name = Fold(argument.substr(0, equals).substr(argument.starts_with("--") ? 2 : 1));
  std::ranges::replace(name, '-', '_');
  if (name == "help" || name == "h") PrintHelp(usage);
  if (std::ranges::find(usage.flags, name) == usage.flags.end()) {
    Misuse("unknown flag " + std::string(argument), usage);
  }
  const bool is_switch = gflags::GetCommandLineFlagInfoOrDie(name.c_str()).type == "bool";
  const bool takes_next = equals == std::string_view::npos && !is_switch;
  if (takes_next && arguments.size() < 2) Misuse(Spelling(name) + " needs a value", usage);
  const std::string value(takes_next                         ? arguments[1]
                          : equals != std::string_view::npos ? argument.substr(equals + 1)
                                                             : "true");
  if (gflags::SetCommandLineOption(name.c_str(), value.c_str()).empty()) {
    Misuse(Spelling(name) + " cannot be \"" + value + "\"", usage);
  }
  return takes_next ? 2 : 1;
}

}  // namespace

std::vector<std::string> ParseArguments(std::span<char* const> arguments, const Usage& usage) {
  std::vector<std::string> operands;
  for (bool flags_ended = false; !arguments.empty();) {
    const std::string_view argument = arguments[0];
    size_t used = 1;
    if (!flags_ended && argument == "--") {
      flags_ended = true;
    } else if (!flags_ended && argument.size() > 1 && argument[0] == '-') {
      used = SetFlag(arguments, usage);
    } else {
      operands.emplace_back(argument);
      flags_ended |= usage.operands_end_flags;
    }
    arguments = arguments.subspan(used);
  }
  if (operands.size() < usage.fewest_operands) Misuse("an argument is missing", usage);
  if (operands.size() > usage.most_operands) {
    Misuse("unexpected argument \"" + operands[usage.most_operands] + "\"", usage);
  }
  return operands;
}

int RunCommand(const std::function<int()>& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    std::fflush(stdout);
    std::fprintf(stderr, "plait: %s\n", Printable(error.what()).c_str());
    return kExitCannotRun;
  }
}

std::vector<std::string> ParseList(const char* flag, std::string_view text) {
  std::vector<std::string> items = core::Split(Fold(text), ',');
  if (items.empty()) throw CannotRun(Spelling(flag) + " is empty; list values with commas");
  return items;
}

int ParseRankCount(const char* flag, const std::string& text) {
  const std::string digits = Fold(text);
  int count = 0;
  const char* end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, count).ptr != end || count < 1 ||
      count > kMaxLocalRanks) {
    throw CannotRun(Spelling(flag) + " has \"" + text + "\"; give a number of ranks from 1 to " +
                    std::to_string(kMaxLocalRanks));
  }
  return count;
}

size_t ParseChoice(const char* flag, std::string_view text, std::span<const char* const> choices) {
  const auto choice = std::ranges::find(choices, Fold(text));
  if (choice != choices.end()) return choice - choices.begin();
  throw CannotRun(
      core::Cat(Spelling(flag), " has \"", text, "\"; choose from ", core::Join(choices)));
}

std::string Printable(std::string_view text) {
  std::string printable;
  for (const unsigned char c : text) {
    if ((c >= 0x20 && c != 0x7f) || c == '\n' || c == '\t') {
      printable += static_cast<char>(c);
    } else {
      printable += {'\\', 'x', "0123456789abcdef"[c / 16], "0123456789abcdef"[c % 16]};
    }
  }
  return printable;
}

std::string ShellWord(std::string_view text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-./,=:").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

}  // namespace plait::tools
