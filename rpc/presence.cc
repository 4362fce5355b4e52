#include "rpc/presence.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <mutex>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "plait/plait.hpp"

namespace plait::rpc::detail {
namespace {

// The first holder shares its hold with its next system call.
constexpr std::chrono::milliseconds kSharingTimeout(5000), kSharingPause(1);

// A forked child closes these, or it would stand for its parent after that one's death.
struct OpenDescriptors {
  static OpenDescriptors& Get() {
    static OpenDescriptors* const all = [] {
      pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                     [] {
                       for (int* each : Get().owners) close(std::exchange(*each, -1));
                       Get().owners.clear();
                       Get().mutex.unlock();
                     });
      return new OpenDescriptors;
    }();
    return *all;
  }

  std::mutex mutex;
  std::set<int*> owners;
};

}  // namespace

void Presence::Open() {
  Release();
  OpenDescriptors& all = OpenDescriptors::Get();
  const std::lock_guard lock(all.mutex);
  descriptor_ = path_.empty() ? socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)
                              : open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (descriptor_ < 0) Fail();
  all.owners.insert(&descriptor_);
}

void Presence::Release() {
  OpenDescriptors& all = OpenDescriptors::Get();
  const std::lock_guard lock(all.mutex);
  all.owners.erase(&descriptor_);
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

bool Presence::Take(bool is_shared) const {
  if (!path_.empty()) {
    const struct flock whole{.l_type = static_cast<int16_t>(is_shared ? F_RDLCK : F_WRLCK)};
    if (fcntl(descriptor_, F_OFD_SETLK, &whole) == 0) return true;
    if (errno != EAGAIN && errno != EACCES) Fail();
    return false;
  }
  if (is_shared) Share();
  const sockaddr_in own{AF_INET, htons(port_), {htonl(INADDR_LOOPBACK)}, {}};
  const auto* const address = reinterpret_cast<const sockaddr*>(&own);
  // Connected to itself, it takes no datagram from anyone.
  if (bind(descriptor_, address, sizeof(own)) == 0 &&
      connect(descriptor_, address, sizeof(own)) == 0) {
    return true;
  }
  if (errno != EADDRINUSE) Fail();
  return false;
}

void Presence::Share() const {
  const int on = 1;
  const bool is_shared =
      path_.empty() ? setsockopt(descriptor_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0
                    : Take(true);
  if (!is_shared) Fail();
}

bool Presence::HoldIfFirst() {
  Open();
  const bool is_first = Take(false);
  is_first ? Share() : Release();
  return is_first;
}

void Presence::Hold() {
  Open();
  for (const auto deadline = Deadline(kSharingTimeout); !Take(true);) {
    if (Deadline() >= deadline) Fail();
    std::this_thread::sleep_for(kSharingPause);
  }
}

void Presence::Fail() const {
  const std::string why = std::generic_category().message(errno);
  throw Error(PLAIT_ERROR_SYSTEM,
              (path_.empty() ? "cannot share the UDP port " + std::to_string(port_) + " on loopback"
                             : "cannot lock \"" + path_ + "\"") +
                  ", by which workers know that their job runs: " + why);
}

}  // namespace plait::rpc::detail
