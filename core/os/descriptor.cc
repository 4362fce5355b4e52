#include "core/os/descriptor.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <unordered_set>

#include "core/settings/settings.h"
#include "plait/mutex.hpp"

namespace plait::core {
namespace {

struct OpenDescriptors {
  Mutex mutex;
  std::unordered_set<int> fds PLAIT_GUARDED_BY(mutex);
};

OpenDescriptors& Open() {
  static OpenDescriptors* const open = [] {
    pthread_atfork([]() PLAIT_ACQUIRES(Open().mutex) { Open().mutex.lock(); },
                   []() PLAIT_RELEASES(Open().mutex) { Open().mutex.unlock(); },
                   []() PLAIT_RELEASES(Open().mutex) {
                     for (const int fd : Open().fds) close(fd);
                     Open().fds.clear();
                     ++fork_generation;
                     Open().mutex.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *open;
}

}  // namespace

Descriptor::Descriptor(const std::function<int()>& open) {
  const MutexLock lock(Open().mutex);
  fd_ = open();
  if (fd_ >= 0) Open().fds.insert(fd_);
}

Descriptor::~Descriptor() {
  if (!*this) return;
  const int error = errno;
  const MutexLock lock(Open().mutex);
  Open().fds.erase(fd_);
  close(fd_);
  errno = error;
}

Doorbell::Doorbell() : event_([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }) {
  if (!event_) FailWithErrno("cannot make an event descriptor");
}

void Doorbell::Ring() const { eventfd_write(fd(), 1); }

void Doorbell::Clear() const {
  eventfd_t rings = 0;
  eventfd_read(fd(), &rings);
}

void PollUntil(std::span<pollfd> descriptors, Time deadline) {
  const int64_t left = std::max<int64_t>(0, (deadline - Clock::now()) / 1ns);
  const timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
  ppoll(descriptors.data(), descriptors.size(), deadline == kNever ? nullptr : &timeout, nullptr);
}

bool AwaitReady(int fd, short events, Time deadline) {
  pollfd entry{fd, events, 0};
  while (poll(&entry, 1, MillisecondsUntil(deadline)) <= 0) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

std::string ErrorText(int error) {
  std::string text = std::generic_category().message(error);
  switch (error) {
    case EMFILE:
      return text + " (raise `ulimit -n`)";
    case ENFILE:
      return text + " (raise the sysctl fs.file-max)";
    case ENOMEM:
      return text + " (check the memory limit, `ulimit -v` and the sysctl vm.max_map_count)";
    default:
      return text;
  }
}

void RaiseDescriptorLimit() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur =
      std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, kWantedDescriptorLimit));
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace plait::core
