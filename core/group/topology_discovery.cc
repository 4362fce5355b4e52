// Finds out which members of a group share a host: those that can attach to each other as shm does,
// by a Unix socket in the same network namespace, as the same user. Host names play no part.
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <string>
#include <vector>

#include "core/group/opening.h"
#include "core/net/local_socket.h"
#include "core/net/wire.h"
#include "core/os/process.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

// Padded to the full length, as every release with this wire version binds it.
std::string SocketName(uint64_t id) {
  return Cat("plait-host-", Hex(id), std::string(sizeof(sockaddr_un::sun_path), '\0'));
}

// Nobody accepts the connection. That the kernel makes it, to the same user, is enough.
bool IsOnThisHost(uint64_t id) {
  if (DialUnix(SocketName(id))) return true;
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
    FailWithErrno("cannot make a Unix socket");
  return false;
}

}  // namespace

// Each rank listens on a Unix socket, and labels its host with the first rank that it can dial.
Topology DiscoverTopology(Bootstrap& bootstrap) {
  if (bootstrap.size() == 1) return {std::array{0}, 0};
  const uint64_t id = RandomId();
  const Descriptor listener = ListenUnix(SocketName(id));
  if (!listener) FailWithErrno("cannot listen on a Unix socket");
  const std::vector<std::string> ids = bootstrap.Allgather(Encode(id));
  int first = 0;
  while (first < bootstrap.rank() && !IsOnThisHost(Reader(ids[first]).Number())) ++first;

  std::vector<int> labels;
  std::vector<int> seen(bootstrap.size());
  for (const std::string& answer : bootstrap.Allgather(Encode(first))) {
    const int host = Reader(answer).Index(bootstrap.size());
    labels.push_back(host + seen[host]++ / kMaxRanksPerHost * bootstrap.size());
  }
  return {labels, bootstrap.rank()};
}

}  // namespace plait::core
