// Tells the system's limits from other failures. Gloo reports both as text, or by ending the
// process.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <exception>
#include <string>

#include "plait/error.hpp"

namespace plait::gloo_plugin {

struct Limit {
  const char* call;  // How Gloo's message names it, if only that call gives the code this meaning.
  int code;
  const char* advice;
};

constexpr auto kLimits = std::to_array<Limit>({
    {"", EMFILE, "the process is out of descriptors: raise `ulimit -n`"},
    {"", ENFILE, "the host is out of descriptors: raise fs.file-max"},
    {"", EADDRINUSE, "the host is out of ports: widen net.ipv4.ip_local_port_range"},
    {"epoll_ctl: ", ENOSPC, "the user is out of epoll watches: raise fs.epoll.max_user_watches"},
    {"", EAGAIN,
     "no thread can start: raise `ulimit -u`, the cgroup's pids.max or vm.max_map_count"},
});

// Throws unless `count` more descriptors can be opened. It opens none.
inline void RequireDescriptors(int count) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  const int end = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, INT_MAX));
  int free = 0;
  // The highest numbers are the last to be taken.
  for (int fd = end - 1; fd >= 0 && free < count; --fd) free += fcntl(fd, F_GETFD) < 0 ? 1 : 0;
  if (free == count) return;
  throw Error(PLAIT_ERROR_LIMIT, "it needs " + std::to_string(count) + " descriptors, and " +
                                     std::to_string(free) + " of " + std::to_string(end) +
                                     " are left; raise `ulimit -n`");
}

// PLAIT_ERROR_LIMIT, with the limit's name, if that is why `step` failed. Otherwise `status`.
inline Error Explain(const std::string& step, const std::exception& error, plait_status status) {
  const std::string text = "cannot " + step + ": " + error.what();
  for (const Limit& limit : kLimits) {
    const std::string sign = std::string(limit.call) + std::strerror(limit.code);
    if (text.find(sign) != text.npos) return {PLAIT_ERROR_LIMIT, text + "; " + limit.advice};
  }
  return {status, text};
}

}  // namespace plait::gloo_plugin
