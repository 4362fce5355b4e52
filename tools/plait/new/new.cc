// `plait new`: copies a template from the installed tree, and fills it in.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include <gflags/gflags.h>

#include "tools/plait/subcommands.h"
#include "tools/support/arguments.h"
#include "tools/support/child.h"

DEFINE_string(template, "p2p",
              "p2p for send and receive of host memory, or ccl for an NCCL-like library.");

namespace plait::tools {
namespace {

namespace fs = std::filesystem;

// By their paths in the project.
using Files = std::map<std::string, std::string>;
using Placeholders = std::map<std::string, std::string>;

constexpr std::array kTemplates{"p2p", "ccl"};
constexpr std::array kAbouts{
    "`plugin.c` gives Unix sockets to Plait's kit, `plait/kit.h`. Put your\n"
    "transport in their place.",
    "`plugin.c` and `provider.c` adapt the library of `ccl.h`, which is **simulated**. Put your\n"
    "own in its place."};
constexpr size_t kLongestName = 64;

void CheckName(const std::string& name) {
  if (name.empty() || name.size() > kLongestName || name == "auto" || name == "shm" ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
    throw CannotRun("a backend cannot be named \"" + name + "\"; use up to " +
                    std::to_string(kLongestName) +
                    " lower-case letters, digits and underscores, and neither auto nor shm");
  }
}

// Build files end in .in, and begin with dot for a period, so that Plait's own build ignores them.
void AddFiles(const fs::path& directory, Files& files) {
  if (!fs::is_directory(directory)) {
    throw CannotRun("there is no template in " + directory.string() + "; install Plait again");
  }
  for (const fs::path& source : fs::recursive_directory_iterator(directory)) {
    if (fs::is_directory(source)) continue;
    std::string path = source.lexically_relative(directory);
    if (path.ends_with(".in")) path.resize(path.size() - 3);
    if (path.starts_with("dot.")) path.erase(0, 3);
    std::ostringstream text;
    if (!(text << std::ifstream(source).rdbuf())) throw CannotRun("cannot read " + source.string());
    files[path] = text.str();
  }
}

// Replaces the placeholders in one pass, so that no value is mistaken for a placeholder.
std::string Filled(const std::string& text, const Placeholders& placeholders) {
  std::string filled;
  for (size_t at = 0; at < text.size();) {
    const auto placeholder = std::ranges::find_if(placeholders, [&](const auto& each) {
      return text.compare(at, each.first.size(), each.first) == 0;
    });
    filled += placeholder != placeholders.end() ? placeholder->second : text.substr(at, 1);
    at += placeholder != placeholders.end() ? placeholder->first.size() : 1;
  }
  return filled;
}

Placeholders PlaceholdersFor(const std::string& name, size_t kind, const fs::path& prefix,
                             const Files& files) {
  const char* const workspace = std::getenv("BUILD_WORKSPACE_DIRECTORY");
  const bool from_checkout =
      workspace != nullptr && fs::exists(fs::path(workspace) / "core/include/plait/plugin.h");
  const std::string checkout = from_checkout ? workspace : "../plait";
  for (const std::string& path : {prefix.string(), checkout}) {
    if (path.find_first_of("\n\r\\") == std::string::npos) continue;
    throw CannotRun("build files cannot name \"" + path + "\"; move Plait to a plainer path");
  }
  std::string sources;
  for (const auto& [path, text] : files) {
    if (!path.ends_with(".c") && !path.ends_with(".cc")) continue;
    sources.append(sources.empty() ? "" : " ").append(path);
  }
  const bool uses_kit = std::string_view(kTemplates[kind]) == "p2p";
  return {{"@NAME@", name},
          {"\"example\"", '"' + name + '"'},
          {"@ABOUT@", kAbouts[kind]},
          {"@SOURCES@", sources},
          {"@LANGUAGES@", sources.find(".cc") != std::string::npos ? "C CXX" : "C"},
          {"@MAKE_KIT@", uses_kit ? " objects/plait_kit.o" : ""},
          {"@CMAKE_LIBRARY@", uses_kit ? "Plait::kit" : "Plait::plugin"},
          {"@BAZEL_KIT@", uses_kit ? "\"@plait//plugins/kit\"" : ""},
          {"@MAKE_PREFIX@", Filled(prefix, {{"$", "$$"}, {"#", "\\#"}})},
          {"@CMAKE_PREFIX@", Filled(prefix, {{"$", "\\$"}, {"\"", "\\\""}, {";", "\\;"}})},
          {"@BAZEL_CHECKOUT@", Filled(checkout, {{"\"", "\\\""}})}};
}

}  // namespace

int New(Arguments arguments) {
  const std::vector<std::string> operands = ParseArguments(
      arguments, {.synopsis = "plait new NAME DIR [--template=p2p|ccl]",
                  .description = "Writes a plugin that builds and conforms as it is, with Make, "
                                 "CMake and Bazel files.",
                  .flags = {"template"},
                  .fewest_operands = 2,
                  .most_operands = 2});
  const std::string& name = operands[0];
  const fs::path directory = operands[1];
  CheckName(name);
  const size_t kind = ParseChoice("template", FLAGS_template, kTemplates);
  if (directory.empty()) throw CannotRun("DIR cannot be an empty word; name a directory");

  const fs::path prefix = fs::path(OwnPath()).parent_path().parent_path();
  Files files;
  for (const char* part : {"every", kTemplates[kind]}) {
    AddFiles(prefix / "share/plait/templates" / part, files);
  }
  const Placeholders placeholders = PlaceholdersFor(name, kind, prefix, files);
  for (const auto& [path, text] : files) {
    if (!fs::exists(fs::symlink_status(directory / path))) continue;
    throw CannotRun((directory / path).string() + " exists already; name a new or empty directory");
  }
  for (const auto& [path, text] : files) {
    std::error_code error;
    fs::create_directories((directory / path).parent_path(), error);
    if (error || !(std::ofstream(directory / path) << Filled(text, placeholders) << std::flush)) {
      throw CannotRun("cannot write " + (directory / path).string() + ": " +
                      (error ? error : std::error_code(errno, std::generic_category())).message());
    }
  }
  const std::string word = Printable(ShellWord(directory.string()));
  std::printf("Wrote the backend %s into %s. To build and test it:\n\n    make -C %s conform\n",
              name.c_str(), word.c_str(), word.c_str());
  return 0;
}

}  // namespace plait::tools
