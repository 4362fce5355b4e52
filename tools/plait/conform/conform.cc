#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "tools/plait/subcommands.h"
#include "tools/support/child.h"

namespace plait::tools {

// The suite is a program of its own, so that the CLI does not carry GoogleTest.
int Conform(Arguments arguments) {
  std::string suite =
      std::filesystem::path(OwnPath()).parent_path().parent_path() / "libexec/plait/conformance";
  std::vector<char*> argv{suite.data()};
  argv.insert(argv.end(), arguments.begin(), arguments.end());
  argv.push_back(nullptr);
  execv(argv[0], argv.data());
  throw std::system_error(errno, std::generic_category(), "cannot run " + suite);
}

}  // namespace plait::tools
