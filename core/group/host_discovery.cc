#include "core/group/host_discovery.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/os/process.h"

namespace plait::core {
namespace {

// The most that shm takes. A larger host counts as several.
constexpr int kMostRanksOnAHost = 256;

// In Linux's abstract namespace, so that it leaves nothing behind.
class Door {
 public:
  explicit Door(uint64_t id) { std::ranges::copy(Cat("plait-host-", Hex(id)), &name_.sun_path[1]); }

  Descriptor Open() const {
    Descriptor socket = Socket();
    if (bind(socket.get(), address(), sizeof(name_)) != 0 || listen(socket.get(), SOMAXCONN) != 0) {
      FailWithErrno("cannot listen on a Unix socket");
    }
    return socket;
  }

  // Nobody answers: the kernel's word that the door is there, and whose it is, is enough.
  bool Knock() const {
    const Descriptor socket = Socket();
    ucred owner{};
    socklen_t length = sizeof(owner);
    return connect(socket.get(), address(), sizeof(name_)) == 0 &&
           getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &owner, &length) == 0 &&
           owner.uid == geteuid();
  }

 private:
  static Descriptor Socket() {
    Descriptor socket(
        [] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
    if (!socket) FailWithErrno("cannot make a Unix socket");
    return socket;
  }
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&name_); }

  sockaddr_un name_{.sun_family = AF_UNIX};
};

}  // namespace

Topology DiscoverHosts(Membership& membership, const Deadline& deadline) {
  if (membership.size() == 1) return {std::array{0}, 0};
  const uint64_t id = RandomId();
  const Descriptor door = Door(id).Open();
  const std::vector<std::string> ids = membership.Allgather(Encode(id), deadline);
  int first = 0;
  while (first < membership.rank() && !Door(Reader(ids[first]).Number()).Knock()) ++first;

  std::vector<int> labels;
  std::vector<int> seen(membership.size());
  for (const std::string& answer : membership.Allgather(Encode(first), deadline)) {
    const int host = Reader(answer).Index(membership.size());
    labels.push_back(host + seen[host]++ / kMostRanksOnAHost * membership.size());
  }
  return {labels, membership.rank()};
}

}  // namespace plait::core
