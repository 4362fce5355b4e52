#include "core/os/descriptor.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <unordered_set>

namespace plait::core {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::unordered_set<int> fds;
};

OpenDescriptors& Open() {
  static OpenDescriptors* const open = [] {
    pthread_atfork([] { Open().mutex.lock(); }, [] { Open().mutex.unlock(); },
                   [] {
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
  const std::lock_guard lock(Open().mutex);
  fd_ = open();
  if (fd_ >= 0) Open().fds.insert(fd_);
}

Descriptor::~Descriptor() {
  if (!*this) return;
  const std::lock_guard lock(Open().mutex);
  Open().fds.erase(fd_);
  close(fd_);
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
  const timespec patience{left / 1'000'000'000, left % 1'000'000'000};
  ppoll(descriptors.data(), descriptors.size(), deadline == kNever ? nullptr : &patience, nullptr);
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
  // Some programs close every possible descriptor before an exec, so a huge limit is not free.
  constexpr rlim_t kEnough = rlim_t{1} << 18;
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = std::max(files.rlim_cur, std::min(files.rlim_max, kEnough));
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace plait::core
