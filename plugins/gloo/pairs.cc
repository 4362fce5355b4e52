#include "plugins/gloo/pairs.h"

#include <gloo/transport/tcp/pair.h>
#include <sys/epoll.h>

#include <mutex>
#include <utility>
#include <vector>

#include "plugins/gloo/sockets.h"
#include "plugins/gloo/system_limits.h"

namespace plait::gloo_plugin {
namespace {

using TcpPair = gloo::transport::tcp::Pair;

// Every rank has a connection, and perhaps a thread, for each peer.
constexpr int kMaxRanks = 512;
// For the device, the transport's event, and the listeners that last while it connects.
constexpr int kSpareDescriptors = 12;

// Gloo has no call that gives a pair its socket, so this reaches the members that it keeps for
// subclasses.
class Adopter : TcpPair {
 public:
  // Only on the I/O thread, and in the step that made the pair. A new pair of Debian's Gloo
  // listens, and that thread would otherwise accept a caller.
  static void Adopt(TcpPair& pair, plugin::File socket) {
    const std::scoped_lock lock(pair.*&Adopter::m_);
    gloo::transport::tcp::Device& device = *(pair.*&Adopter::device_);
    int& descriptor = pair.*&Adopter::fd_;
    if (descriptor >= 0) {
      device.unregisterDescriptor(descriptor, &pair);
      ::close(std::exchange(descriptor, -1));
    }
    // For Gloo's messages. A connection that has been reset has no peer, and fails when it is used.
    sockaddr_storage peer{};
    socklen_t bytes = sizeof(peer);
    getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer), &bytes);
    pair.*& Adopter::peer_ = gloo::transport::tcp::Address(peer);

    device.registerDescriptor(socket.get(), EPOLLIN, &pair);
    descriptor = socket.Release();
    (pair.*&Adopter::changeState)(CONNECTED);
  }
};

std::shared_ptr<Device> DeviceFor(const plait_setup& setup) {
  if (setup.size > kMaxRanks) {
    throw Error(PLAIT_ERROR_LIMIT, "gloo takes at most 512 ranks; use ucx");
  }
  RequireDescriptors(setup.size - 1 + kSpareDescriptors);
  return Device::At(setup.address);
}

}  // namespace

Pairs::Pairs(const plait_setup& setup)
    : device_(DeviceFor(setup)), context_(device_->get().createContext(setup.rank, setup.size)) {
  context_->setTimeout(kForever);
  if (setup.size == 1) return;
  std::vector<plugin::File> sockets = ConnectSockets(setup);
  try {
    device_->RunOnIoThread([&] {
      for (int peer = 0; peer < setup.size; ++peer) {
        if (peer == setup.rank) continue;
        Adopter::Adopt(static_cast<TcpPair&>(*context_->createPair(peer)),
                       std::move(sockets[peer]));
      }
    });
  } catch (const std::exception& error) {
    CloseAll();
    throw Explain("hand Gloo its connections", error, PLAIT_ERROR_SYSTEM);
  }
}

// Destroying a pair closes it in good order. Its own `close` would reset the connection.
void Pairs::Close(int peer) {
  if (!context_->getPair(peer)) return;
  const Device::FastLoop fast_loop(*device_);
  context_->getPair(peer).reset();
}

void Pairs::CloseAll() {
  for (int peer = 0; peer < context_->size; ++peer) Close(peer);
}

}  // namespace plait::gloo_plugin
