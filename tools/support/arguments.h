// Reading a command line. Flags are defined with gflags, and each subcommand names those it takes.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/text/text.h"

namespace plait::tools {

constexpr int kExitFailed = 1;
constexpr int kExitCannotRun = 2;

// Bad usage, or a backend that cannot run here.
struct CannotRun : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Usage {
  const char* synopsis;
  const char* description;
  std::vector<const char*> flags{};
  size_t fewest_operands = 0;
  size_t most_operands = 0;
  bool operands_end_flags = false;  // Flags after the first operand belong to that program.
};

// Sets the flags, and returns the operands. Prints the help and exits if that is asked for.
std::vector<std::string> ParseArguments(std::span<char* const> arguments, const Usage& usage);

// Runs a program's body. If that throws, prints the error and returns kExitCannotRun.
int RunCommand(const std::function<int()>& body);

using core::Fold;
// The folded items of a comma-separated flag; at least one.
std::vector<std::string> ParseList(const char* flag, std::string_view text);
int ParseRankCount(const char* flag, const std::string& text);
// Which of `choices` the flag's value is.
size_t ParseChoice(const char* flag, std::string_view text, std::span<const char* const> choices);

// With control characters escaped, for text from a plugin or a file that is going to a terminal.
std::string Printable(std::string_view text);
// As one word of a shell command.
std::string ShellWord(std::string_view text);

}  // namespace plait::tools
