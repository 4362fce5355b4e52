#include "testing/chaos/network.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <stdexcept>

#include "tools/support/child.h"

namespace plait::chaos {

void EnterHost(const std::string& pid) {
  const std::filesystem::path directory = std::filesystem::current_path();
  for (const char* kind : {"net", "ipc", "uts", "mnt"}) {
    const int file = open(("/proc/" + pid + "/ns/" + kind).c_str(), O_RDONLY | O_CLOEXEC);
    if (setns(file, 0) != 0) throw std::runtime_error("cannot enter the host of process " + pid);
    close(file);
  }
  std::filesystem::current_path(directory);
}

bool RunOnNetwork(const std::string& function, int host) {
  tools::Child shell({{"bash", "-c", function + " " + std::to_string(host + 1)}});
  while (!shell.status()) {
    shell.Await(1000, [](int /*stream*/, std::string_view data) {
      std::fwrite(data.data(), 1, data.size(), stderr);
    });
  }
  return shell.status() == 0;
}

int BreakControlConnections(bool reset) {
  int broken = 0;
  for (int fd = STDERR_FILENO + 1; fd < 512; ++fd) {
    // A duplicate keeps this socket open, even if Plait closes its own descriptor meanwhile.
    const int copy = dup(fd);
    if (copy < 0) continue;
    const auto option = [&](int level, int name) {
      int value = 0;
      socklen_t length = sizeof(value);
      return getsockopt(copy, level, name, &value, &length) == 0 ? value : 0;
    };
    // The core's keepalive setting identifies its control connections: no backend uses it.
    if (option(IPPROTO_TCP, TCP_KEEPIDLE) == 15 && option(SOL_SOCKET, SO_ACCEPTCONN) == 0) {
      const sockaddr nowhere{.sa_family = AF_UNSPEC};
      reset ? connect(copy, &nowhere, sizeof(nowhere)) : shutdown(copy, SHUT_RDWR);
      ++broken;
    }
    close(copy);
  }
  return broken;
}

}  // namespace plait::chaos
