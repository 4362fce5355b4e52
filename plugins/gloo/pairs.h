// Gloo's connections from this rank to every other.
#pragma once

#include <gloo/transport/context.h>
#include <gloo/transport/unbound_buffer.h>

#include <chrono>
#include <memory>

#include "plait/plugin.h"
#include "plugins/gloo/device.h"

namespace plait::gloo_plugin {

using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;

// In Gloo, a wait that times out closes every pair, and the largest duration expires at once.
constexpr std::chrono::milliseconds kForever = std::chrono::hours(24 * 365);

class Pairs {
 public:
  explicit Pairs(const plait_setup& setup);
  ~Pairs() { CloseAll(); }

  gloo::transport::Context& context() const { return *context_; }
  Buffer Wrap(const void* memory, size_t bytes) const {
    return context_->createUnboundBuffer(const_cast<void*>(memory), bytes);
  }

  // Afterwards Gloo touches no buffer on that peer's account, and wakes no waiter either. What has
  // been written still arrives. No other thread may be posting to the peer.
  void Close(int peer);
  void CloseAll();

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
};

}  // namespace plait::gloo_plugin
