// Watches the socket on which a worker takes TCP connections. When UCX's own thread fails to accept
// one, it closes that socket for good, and tells only its log.
#pragma once

#include <sys/socket.h>
#include <sys/stat.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "plait/mutex.hpp"
#include "plugins/boundary/timer.h"

namespace plait::ucx {

class Listener {
 public:
  // From any thread: some listener of this process is about to close.
  static void OnAcceptFailure(std::string why) {
    Listeners& all = All();
    const MutexLock lock(all.mutex);
    all.why = std::move(why);
    all.failed_at = std::chrono::steady_clock::now();
    any_failed_ = true;
    for (const plugin::Timer* alarm : all.alarms) alarm->Set(std::chrono::milliseconds(1));
  }

  static bool AnyFailed() { return any_failed_; }

  // The socket is among `descriptors`, if there is one. `alarm` rings after a failure.
  Listener(std::span<const int> descriptors, const plugin::Timer& alarm) : alarm_(alarm) {
    for (const int descriptor : descriptors) {
      int listens = 0;
      socklen_t length = sizeof(listens);
      if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 &&
          listens != 0) {
        socket_ = descriptor;
        inode_ = InodeOf(descriptor);
      }
    }
    Listeners& all = All();
    const MutexLock lock(all.mutex);
    all.alarms.insert(&alarm_);
  }

  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  ~Listener() {
    Listeners& all = All();
    const MutexLock lock(all.mutex);
    all.alarms.erase(&alarm_);
  }

  // Why the socket has closed, if it has. Costs nothing until there has been a failure.
  std::optional<std::string> Failure() const {
    if (!any_failed_ || socket_ < 0 || InodeOf(socket_) == inode_) return std::nullopt;
    Listeners& all = All();
    const MutexLock lock(all.mutex);
    return all.why;
  }

  // Whether the socket has closed, or a failure is so recent that it may yet close.
  bool NeedsPolling() const {
    if (!any_failed_) return false;
    if (Failure()) return true;
    Listeners& all = All();
    const MutexLock lock(all.mutex);
    return std::chrono::steady_clock::now() < all.failed_at + kClosingTime;
  }

 private:
  // From UCX's message to its closing the socket, even on a busy machine.
  static constexpr std::chrono::milliseconds kClosingTime{500};

  struct Listeners {
    Mutex mutex;
    std::set<const plugin::Timer*> alarms PLAIT_GUARDED_BY(mutex);
    std::string why PLAIT_GUARDED_BY(mutex);
    std::chrono::steady_clock::time_point failed_at PLAIT_GUARDED_BY(mutex);
  };

  static Listeners& All() {
    static auto* const listeners = new Listeners;
    return *listeners;
  }

  static ino_t InodeOf(int descriptor) {
    struct stat status{};
    return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
  }

  static inline std::atomic<bool> any_failed_ = false;
  const plugin::Timer& alarm_;
  int socket_ = -1;
  ino_t inode_ = 0;
};

}  // namespace plait::ucx
