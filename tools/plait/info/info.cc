#include <cstdio>

#include "tools/plait/subcommands.h"
#include "tools/support/accelerator.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"
#include "tools/support/child.h"

namespace plait::tools {
namespace {

void PrintField(const char* name, const std::string& value) {
  std::printf("  %-14s %s\n", name, Printable(value).c_str());
}

int Show(const std::string& backend) {
  const plait_backend_info info = DescribeBackend(backend);
  const bool ready = plait_backend_probe(backend.c_str()) == PLAIT_OK;
  std::printf("%s %s\n", info.name, Printable(info.version).c_str());
  PrintField("status", ready ? "ready" : plait_error_message());
  PrintField("file", info.path);
  if (const plait_memory_provider* provider = FindProvider(backend, "")) {
    PrintField("memory", ready ? DescribeDevices(*provider) : provider->name);
  }
  PrintField("capabilities", Listing(CapabilityNames(info.capabilities)));
  PrintField("native", Listing(KindNames(info.native_kinds)));
  PrintField("core-built", Listing(KindNames(~info.native_kinds)));
  std::printf("  options\n");
  for (const plait_option* const* option = info.options; *option != nullptr; ++option) {
    const std::string setting = std::string((*option)->name) + "=" + (*option)->default_value;
    std::printf("    %-18s %s\n", Printable(setting).c_str(), Printable((*option)->help).c_str());
  }
  return ready ? 0 : kExitCannotRun;
}

// Loads the backend in its own process, so that a plugin that crashes or interferes hides no other.
void ShowInChildProcess(const std::string& backend) {
  Child child({{OwnPath(), "info", "--", backend}});
  std::string output;
  while (!child.status()) {
    child.Await(100, [&](int /*stream*/, std::string_view data) { output += data; });
  }
  if (ExitCode(*child.status()) > kExitCannotRun) {
    output = "plait: the process that loaded it " + DescribeStatus(*child.status()) + "\n";
  }
  if (constexpr std::string_view kError = "plait: "; output.starts_with(kError)) {
    output = backend + "\n  status         " + output.substr(kError.size());
  }
  std::printf("\n%s", Printable(output).c_str());
}

}  // namespace

int Info(Arguments arguments) {
  const std::vector<std::string> operands = ParseArguments(
      arguments, {.synopsis = "plait info [BACKEND|PATH]",
                  .description = "Shows which backends load, why the others do not, and their "
                                 "capabilities and options.",
                  .most_operands = 1});
  if (!operands.empty()) return Show(operands[0]);
  std::vector<std::string> names;
  Check(plait_backend_list(
      [](void* context, const void* name, uint64_t bytes) {
        static_cast<decltype(names)*>(context)->emplace_back(static_cast<const char*>(name), bytes);
      },
      &names));
  std::printf("Plait %s. Backends: %s.\n", plait_version(), Printable(Listing(names)).c_str());
  for (const std::string& name : names) ShowInChildProcess(name);
  return 0;
}

}  // namespace plait::tools
