#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>

#include "plait/plait.h"
#include "tools/plait/subcommands.h"
#include "tools/support/arguments.h"

namespace plait::tools {
namespace {

struct Subcommand {
  const char* name;
  int (*run)(Arguments);
  const char* summary;
};

// The Python package's `plait` runs this itself, and passes the other subcommands here.
int BuildAdapter(Arguments /*arguments*/) {
  throw CannotRun("build-adapter belongs to the Python package: python -m plait build-adapter");
}

constexpr auto kSubcommands = std::to_array<Subcommand>({
    {"info", Info, "show the backends, their capabilities and their options"},
    {"run", Run, "start the ranks of a job on this host"},
    {"conform", Conform, "test a backend against the conformance suite"},
    {"bench", Bench, "time a backend's collectives"},
    {"new", New, "start a plugin project"},
    {"trace", Trace, "explain a hang or a mismatch from flight-recorder dumps"},
    {"build-adapter", BuildAdapter, "build the Python package's adapter for its PyTorch"},
});

void PrintOverview(std::FILE* file) {
  std::fprintf(file, "Usage: plait COMMAND [ARGUMENTS]\n\n");
  for (const Subcommand& command : kSubcommands) {
    std::fprintf(file, "  %-14s %s\n", command.name, command.summary);
  }
  std::fprintf(file, "\n`plait COMMAND --help` gives the details.\n");
}

int Main(Arguments arguments) {
  // `bazel run` starts a program in its own tree, but the user's paths are relative to the shell's.
  if (const char* directory = std::getenv("BUILD_WORKING_DIRECTORY")) {
    std::filesystem::current_path(directory);
    unsetenv("BUILD_WORKING_DIRECTORY");
  }
  const std::string name = arguments.empty() ? "" : Fold(arguments[0]);
  for (const Subcommand& command : kSubcommands) {
    if (name == command.name) return command.run(arguments.subspan(1));
  }
  if (name == "--version" || name == "version") {
    std::printf("plait %s (ABI %d.%d)\n", plait_version(), PLAIT_ABI_MAJOR, PLAIT_ABI_MINOR);
    return 0;
  }
  const bool wants_help = name == "--help" || name == "-h" || name == "help";
  PrintOverview(wants_help ? stdout : stderr);
  if (!wants_help && !name.empty()) throw CannotRun("unknown command \"" + name + "\"");
  return wants_help ? 0 : kExitCannotRun;
}

}  // namespace
}  // namespace plait::tools

int main(int argc, char** argv) {
  return plait::tools::RunCommand([&] { return plait::tools::Main({argv + 1, argv + argc}); });
}
