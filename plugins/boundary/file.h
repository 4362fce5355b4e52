// An owned file descriptor, and the failures of system calls.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "plait/error.hpp"

namespace plait::plugin {

// Advice on the limit that an errno stands for, or null if it stands for none.
inline const char* LimitBehind(int error) {
  switch (error) {
    case EMFILE:
      return " (raise `ulimit -n`)";
    case ENFILE:
      return " (raise the sysctl fs.file-max)";
    case ENOMEM:
    case ENOBUFS:
      return " (check the memory limit, `ulimit -v` and the sysctl vm.max_map_count)";
    default:
      return nullptr;
  }
}

// Running out of something is PLAIT_ERROR_LIMIT, whatever `status` says.
[[noreturn]] inline void FailWithErrno(const std::string& what,
                                       plait_status status = PLAIT_ERROR_SYSTEM) {
  const int error = errno;
  const std::string message = what + ": " + std::generic_category().message(error);
  if (const char* limit = LimitBehind(error)) throw Error(PLAIT_ERROR_LIMIT, message + limit);
  throw Error(status, message);
}

// Returns the result of a system call, or throws if that is negative.
inline int CheckErrno(int result, const char* what) {
  if (result < 0) FailWithErrno(what);
  return result;
}

class File {
 public:
  File() = default;
  explicit File(int fd) : fd_(fd) {}
  // Throws if the call that gave `fd` failed.
  File(int fd, const char* what) : fd_(fd) {
    if (fd < 0) FailWithErrno(std::string("cannot make ") + what, PLAIT_ERROR_LIMIT);
  }
  File(File&& other) noexcept : fd_(other.Release()) {}
  File& operator=(File other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~File() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  int Release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace plait::plugin
