// Owned file descriptors.
#pragma once

#include <poll.h>

#include <cerrno>
#include <functional>
#include <span>
#include <string>
#include <utility>

#include "core/os/clock.h"
#include "core/text/text.h"

namespace plait::core {

// Changes in a forked child, where the parent's threads, descriptors and groups are gone.
inline int fork_generation = 0;

// Closing leaves errno as it was, so a failed call's descriptor can be dropped before the report.
// A forked child closes its copy, so that it neither hides its parent's death nor holds its locks.
class Descriptor {
 public:
  Descriptor() = default;
  // Owns what `open` returns, with no fork in between. Empty, with errno set, if that is negative.
  explicit Descriptor(const std::function<int()>& open);
  Descriptor(Descriptor&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), generation_(other.generation_) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0 && generation_ == fork_generation; }

 private:
  int fd_ = -1;
  int generation_ = fork_generation;
};

// Wakes a thread that is in poll().
class Doorbell {
 public:
  Doorbell();
  void Ring() const;
  void Clear() const;
  int fd() const { return event_.get(); }
  bool inherited() const { return !event_; }  // From the parent of a fork, and so closed.

 private:
  Descriptor event_;
};

// As poll(), but to the microsecond.
void PollUntil(std::span<pollfd> descriptors, Time deadline);
// Whether the descriptor became ready before the deadline.
bool AwaitReady(int fd, short events, Time deadline);

// Raises the soft limit toward the hard one. Linux's default of 1,024 is too low for a large job.
void RaiseDescriptorLimit();

// As strerror(), with the limit to raise if the error means that one was reached.
std::string ErrorText(int error);

template <typename... Parts>
[[noreturn]] void FailWithErrno(const Parts&... parts) {
  const int error = errno;
  const bool exhausted = error == ENOMEM || error == EMFILE || error == ENFILE;
  Fail(exhausted ? PLAIT_ERROR_LIMIT : PLAIT_ERROR_SYSTEM, parts..., ": ", ErrorText(error));
}

}  // namespace plait::core
