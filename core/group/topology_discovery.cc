// Finds out which members of a group share a host: those that can attach to each other as shm does,
// by a Unix socket in the same network namespace, as the same user. Host names play no part.
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <string>
#include <utility>
#include <vector>

#include "core/group/opening.h"
#include "core/net/local_socket.h"
#include "core/net/wire.h"
#include "core/os/process.h"
#include "core/settings/settings.h"
#include "core/topology/machine.h"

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
Topology DiscoverTopology(Bootstrap& bootstrap, bool with_locality) {
  if (bootstrap.size() == 1) return {std::array{0}, 0};
  const uint64_t id = RandomId();
  const Descriptor listener = ListenUnix(SocketName(id));
  if (!listener) FailWithErrno("cannot listen on a Unix socket");
  const std::vector<std::string> ids = bootstrap.Allgather(Encode(id));
  int first = 0;
  while (first < bootstrap.rank() && !IsOnThisHost(Reader(ids[first]).Number())) ++first;
  const Locality own = with_locality ? OwnLocality() : Locality();

  std::vector<int> labels;
  std::vector<Locality> localities;
  std::vector<int> seen(bootstrap.size());
  for (const std::string& answer : bootstrap.Allgather(
           with_locality ? Encode(first, own.numa_node, own.l3_cache) : Encode(first))) {
    Reader reader(answer);
    const int host = reader.Index(bootstrap.size());
    labels.push_back(host + seen[host]++ / kMaxRanksPerHost * bootstrap.size());
    localities.push_back(
        reader.rest().empty() ? Locality() : Locality{reader.Number<int>(), reader.Number<int>()});
  }
  return {labels, bootstrap.rank(), std::move(localities)};
}

}  // namespace plait::core
