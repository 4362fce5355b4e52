#include "plugins/gloo/pairs.h"

#include <gloo/common/error.h>
#include <gloo/transport/pair.h>

#include <future>
#include <vector>

#include "plugins/boundary/host.h"
#include "plugins/boundary/threads.h"
#include "plugins/gloo/system_limits.h"

namespace plait::gloo_plugin {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// Every rank listens at one address for each peer.
constexpr int kMaxRanks = 512;
// For the device, the transport's event, and what Gloo holds for a moment as it connects.
constexpr int kSpareDescriptors = 12;

#if __has_include(<gloo/transport/tcp/listener.h>)
constexpr bool kPairsShareAListener = true;
#else
constexpr bool kPairsShareAListener = false;
#endif

std::shared_ptr<Device> DeviceFor(const plait_setup& setup) {
  if (setup.size > kMaxRanks) {
    throw Error(PLAIT_ERROR_LIMIT, "gloo takes at most 512 ranks; use ucx");
  }
  // Before any peer connects: Gloo's I/O thread ends the process if it cannot accept.
  RequireDescriptors(setup.size - 1 + kSpareDescriptors);
  return Device::At(setup.address);
}

}  // namespace

Pairs::Pairs(const plait_setup& setup) : device_(DeviceFor(setup)) {
  const Device::FastLoop fast_loop(*device_);
  context_ = device_->get().createContext(setup.rank, setup.size);
  context_->setTimeout(kForever);
  try {
    if (setup.size > 1) Connect(setup);
  } catch (...) {
    const int unfinished = connecting_;
    for (int peer = 0; peer < setup.size; ++peer) {
      if (peer != unfinished) Close(peer);
    }
    if (unfinished >= 0) device_->Abandon(context_);
    throw;
  }
}

std::string Pairs::Listen() {
  std::string addresses;
  try {
    for (int peer = 0; peer < context_->size; ++peer) {
      if (peer == context_->rank) continue;
      const std::vector<char> address = context_->createPair(peer)->address().bytes();
      addresses.append(address.begin(), address.end());
    }
  } catch (const std::exception& error) {
    throw Explain("listen", error, PLAIT_ERROR_SYSTEM);
  }
  return addresses;
}

void Pairs::ConnectPairs(const std::vector<std::string>& addresses,
                         const std::atomic<bool>& stopping) {
  const int self = context_->rank;
  for (int peer = 0; peer < context_->size && !stopping; ++peer) {
    if (peer == self) continue;
    connecting_ = peer;
    const size_t bytes = addresses[peer].size() / (context_->size - 1);
    const char* address = &addresses[peer][(self - (self > peer ? 1 : 0)) * bytes];
    try {
      context_->getPair(peer)->connect({address, address + bytes});
    } catch (const std::exception& error) {
      throw Explain("connect to rank " + std::to_string(peer), error, PLAIT_ERROR_PEER_LOST);
    }
  }
}

// Closing a pair resets its connection, and a Gloo with a listener for each pair ends a process
// that accepts a connection that was reset. A wait that times out closes every pair in good order.
// That is no way for a later Gloo, which ends this process if a pair that has failed then fails to
// connect.
void Pairs::InterruptConnect() {
  if (kPairsShareAListener) {
    context_->getPair(connecting_)->close();
    return;
  }
  try {
    Wrap(nullptr, 0)->waitRecv(1ms);
  } catch (const gloo::IoException&) {
    return;  // As intended.
  }
}

// Gloo's connect blocks, so it runs on a thread, while this one watches the group. The thread
// starts before any peer can connect, so that a rank that cannot start one resets no connection.
void Pairs::Connect(const plait_setup& setup) {
  const std::string own = Listen();
  std::promise<std::vector<std::string>> addresses;
  std::atomic<bool> stopping = false;
  std::packaged_task<void()> dial(
      [&, all = addresses.get_future()]() mutable { ConnectPairs(all.get(), stopping); });
  std::future<void> connected = dial.get_future();
  std::thread thread;
  try {
    thread = plugin::StartThread("plait-gloo-dial", std::move(dial));
  } catch (const std::exception& error) {
    throw Explain("connect", error, PLAIT_ERROR_LIMIT);
  }
  try {
    addresses.set_value(plugin::Allgather(setup, own));
  } catch (...) {
    addresses.set_exception(std::current_exception());
  }
  plait_status status = PLAIT_OK;
  while (connected.wait_for(5ms) != std::future_status::ready) {
    if (connecting_ < 0) continue;
    if (status == PLAIT_OK) status = setup.check(&setup);
    stopping = status != PLAIT_OK;
    if (stopping) InterruptConnect();
  }
  thread.join();
  CheckHost(status);
  connected.get();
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
