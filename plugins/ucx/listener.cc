#include "plugins/ucx/listener.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <atomic>
#include <chrono>
#include <set>

#include "plait/mutex.hpp"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;

// From UCX's message to its closing the socket, even on a busy machine.
constexpr auto kClosingTime = 500ms;

std::atomic<bool> accept_has_failed = false;

struct Listeners {
  Mutex mutex;
  std::set<const plugin::Timer*> alarms PLAIT_GUARDED_BY(mutex);
  std::string why PLAIT_GUARDED_BY(mutex);
  std::chrono::steady_clock::time_point failed_at PLAIT_GUARDED_BY(mutex);
};

Listeners& AllListeners() {
  static auto* const listeners = new Listeners;
  return *listeners;
}

ino_t InodeOf(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

void Listener::OnAcceptFailure(std::string why) {
  Listeners& all = AllListeners();
  const MutexLock lock(all.mutex);
  all.why = std::move(why);
  all.failed_at = std::chrono::steady_clock::now();
  accept_has_failed = true;
  for (const plugin::Timer* alarm : all.alarms) alarm->Set(1ms);
}

Listener::Listener(std::span<const int> descriptors, const plugin::Timer& alarm) : alarm_(alarm) {
  for (const int descriptor : descriptors) {
    int listens = 0;
    socklen_t length = sizeof(listens);
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens != 0) {
      socket_ = descriptor;
      inode_ = InodeOf(descriptor);
    }
  }
  Listeners& all = AllListeners();
  const MutexLock lock(all.mutex);
  all.alarms.insert(&alarm_);
}

Listener::~Listener() {
  Listeners& all = AllListeners();
  const MutexLock lock(all.mutex);
  all.alarms.erase(&alarm_);
}

std::optional<std::string> Listener::Failure() const {
  if (!accept_has_failed || socket_ < 0 || InodeOf(socket_) == inode_) return std::nullopt;
  Listeners& all = AllListeners();
  const MutexLock lock(all.mutex);
  return all.why;
}

bool Listener::AnyFailed() { return accept_has_failed; }

bool Listener::NeedsPolling() const {
  if (!accept_has_failed) return false;
  if (Failure()) return true;
  Listeners& all = AllListeners();
  const MutexLock lock(all.mutex);
  return std::chrono::steady_clock::now() < all.failed_at + kClosingTime;
}

}  // namespace plait::ucx
