// The inside of an agent. It owns the parts, and routes each frame to the part that handles it.
#pragma once

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "plait/mutex.hpp"
#include "rpc/autograd/contexts.h"
#include "rpc/calls.h"
#include "rpc/departure.h"
#include "rpc/directory.h"
#include "rpc/membership.h"
#include "rpc/references.h"
#include "rpc/shutdown.h"

namespace plait::rpc::detail {

Time DeadlineAfter(std::chrono::milliseconds timeout);

class Worker final : public std::enable_shared_from_this<Worker>,
                     Transport::Listener,
                     Membership::Listener {
 public:
  // For a job of fixed size.
  Worker(std::vector<std::string> names, Group group, Options chosen);
  // For a job whose workers come and go. Then call Start.
  Worker(std::unique_ptr<Membership> membership, Route route, Options chosen);

  // Takes the change that came with the route. Returns once every member knows this worker.
  void Start(Change first);
  void Stop();

  std::string NameOf(int32_t worker) const { return directory.NameOf(worker); }
  bool is_lost(int32_t worker) const { return directory.is_lost(worker); }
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

  Directory directory;
  const int32_t self;  // Its number. Only the public API has ids.
  const int32_t id;
  const Options options;

 private:
  Scheduler::Hooks SchedulerHooks();
  void Process();
  // Waits for it. One thread at a time.
  void RunOnPoller(std::function<void()> task);
  void OnChange(Change change, Route route) override;
  void OnExpelled(const Error& why) override;
  // False if it was lost already.
  bool Lose(int32_t peer, const Error& why);
  void Deliver(int32_t peer, Packet packet) override;
  void OnPeerLost(int32_t peer, const Error& why) override;
  Message Unpack(int32_t peer, Frame& frame);
  void HandleRequest(int32_t peer, Frame frame);
  void Run(const Frame& frame, Message arguments, std::shared_ptr<Responder> responder);
  void HandleOneWay(int32_t peer, Frame frame);

  Mutex stopping_;                                // Lets one thread at a time run Stop.
  const std::unique_ptr<Membership> membership_;  // Null in a job of fixed size.
  std::atomic<std::packaged_task<void()>*> poller_task_ = nullptr;

 public:
  Scheduler scheduler;
  Calls calls{*this};
  References references{*this};
  Contexts contexts{*this};
  GracefulShutdown shutdown{*this};
  Departure departure{*this};
  // Last, since destroying it runs callbacks that notify the scheduler.
  Router router;
};

}  // namespace plait::rpc::detail
