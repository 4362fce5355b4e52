// The inside of an agent. It owns the parts, and routes each frame to the part that handles it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plait/mutex.hpp"
#include "rpc/autograd/contexts.h"
#include "rpc/calls.h"
#include "rpc/references.h"
#include "rpc/shutdown.h"

namespace plait::rpc::detail {

Time DeadlineAfter(std::chrono::milliseconds timeout);

class Worker final : public std::enable_shared_from_this<Worker>, Transport::Listener {
 public:
  Worker(std::vector<std::string> all_names, Group group, Options chosen);

  void Stop();

  std::string NameOf(int32_t worker) const;
  bool is_lost(int32_t worker) const { return lost_[worker]; }
  Engine& engine() const;

  std::shared_ptr<Call> NewCall(int32_t peer, std::string title, Timeout timeout);
  // A failure to send fails the call. This throws only if its wait for room is interrupted.
  void SendRequest(const std::shared_ptr<Call>& call, Frame frame, Message message = {});
  // For the program's own calls, which have its autograd context and are subject to flow control.
  void SendUserRequest(const std::shared_ptr<Call>& call, Frame frame, Message message = {});
  // Throws if the frame cannot be encoded.
  void Send(int32_t peer, Frame frame, Message message);
  void SendOneWay(int32_t peer, const Frame& frame) noexcept;
  // To every worker but this one.
  void SendToAll(const Frame& frame) noexcept;
  void DestroyOffPoller(std::shared_ptr<void> garbage) override;
  // Runs `act` on this worker, if it still exists, when the result's last copy is destroyed.
  std::shared_ptr<void> OnLastRelease(const auto& act) {
    return {nullptr, [weak = weak_from_this(), act](void* /*unused*/) {
              if (const std::shared_ptr<Worker> alive = weak.lock()) act(*alive);
            }};
  }

  const std::vector<std::string> names;
  const int32_t self;
  const int32_t size;
  const Options options;

 private:
  void Deliver(int32_t peer, Packet packet) override;
  void OnPeerLost(int32_t peer, const Error& why) override;
  Message Unpack(int32_t peer, Frame& frame);
  void HandleRequest(int32_t peer, Frame frame);
  void Run(const Frame& frame, Message arguments, std::shared_ptr<Responder> responder);
  void HandleOneWay(int32_t peer, Frame frame);

  std::vector<std::atomic<bool>> lost_;
  Mutex stopping_;  // Lets one thread at a time run Stop.

 public:
  Scheduler scheduler;
  Calls calls{*this};
  References references{*this};
  Contexts contexts{*this};
  GracefulShutdown shutdown{*this};
  // Last, since destroying it runs callbacks that notify the scheduler.
  Transport transport;
};

}  // namespace plait::rpc::detail
