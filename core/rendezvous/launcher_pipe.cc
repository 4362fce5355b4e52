#include "core/rendezvous/launcher_pipe.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/os/descriptor.h"
#include "core/os/process.h"
#include "core/text/text.h"

namespace plait::core {

void TellLauncher(std::string_view state) {
  const std::optional<std::string> path = Environment("PLAIT_LAUNCHER_PIPE");
  if (!path) return;
  // Open for reading too, so that the write cannot raise SIGPIPE.
  const Descriptor pipe([&] { return open(path->c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC); });
  struct stat status{};
  if (!pipe || fstat(pipe.get(), &status) != 0 || !S_ISFIFO(status.st_mode)) return;
  const std::string line = Cat(state, " ", Environment("RANK").value_or(""), " ",
                               Environment("PLAIT_RESTART_COUNT").value_or("0"), "\n");
  if (write(pipe.get(), line.data(), line.size()) < 0) Debug("cannot write to the launcher's pipe");
}

bool IsReplacement() { return Environment("PLAIT_RESTART_COUNT").value_or("0") != "0"; }

}  // namespace plait::core
