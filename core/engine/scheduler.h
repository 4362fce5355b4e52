// Decides when each request may start, and starts it. Not thread-safe.
//
// Collectives start one at a time, in the order of their calls. Sends and receives start at once,
// unless the plugin has no tags: then they queue with the collectives, and go in batches.
#pragma once

#include <span>
#include <vector>

#include "core/engine/config.h"
#include "core/engine/device_requests.h"
#include "core/executor/team.h"
#include "core/request/requests.h"
#include "core/transport/transports.h"

namespace plait::core {

class Scheduler {
 public:
  Scheduler(const GroupInfo& group, const EngineConfig& config, Requests& requests,
            Transports& transports, DeviceRequests& devices);

  // Makes room for a batch, so that Schedule cannot fail on host memory.
  void Reserve(size_t requests) { batch_.reserve(requests); }
  // Marks the sends and receives of one call that must reach the plugin together.
  void LinkBatch(std::span<Request* const> requests) const;
  // Starts or queues a new request. Throws only if its DeviceOp cannot start. Call PostBatch after
  // the last request of a call.
  void Schedule(Request& request);
  void PostBatch();
  bool can_start() const { return blockers_ == 0 && !requests_.in<State::kQueued>().empty(); }
  // Starts the first queued collective or batch.
  void StartNext();
  // Advances the running collective. Returns whether anything happened.
  bool Step() { return running() && StepRunning(); }
  bool can_step() const { return running() && executor_.can_step(); }
  // For a request that has ended: lets those behind it start.
  void Release(Request& request);
  // Whether a plugin or a device may still touch the request's buffers.
  bool HoldsBuffers(const Request& request) const;
  const Executor& executor() const { return executor_; }

  // The fast path's part. It is only for a group with nothing pending.

  // Whether Schedule could post such a request's own task at once.
  bool MayPostAtOnce(plait_kind kind) const { return (kinds_posted_at_once_ >> kind & 1) != 0; }
  // Whether it would, for a task of such a kind.
  bool PostsAtOnce(const plait_task& task) const {
    if (!IsCollective(task.kind)) return task.peer != group_.rank;
    return (task.count != 0 || task.kind == PLAIT_BARRIER) && transports_.Supports(task);
  }
  void PostAtOnce(Request& request) {
    const plait_task* const task = PrepareToPost(request);
    transports_.Post({&task, 1});
  }
  // No queued request will start until this one is released.
  void BlockQueue(Request& request) {
    request.blocks_queue = true;
    ++blockers_;
  }

 private:
  bool running() const { return running_ != nullptr && running_->state == State::kRunning; }
  const plait_task* PrepareToPost(Request& request) {
    if (!request.collective()) transports_.gate().Translate(request.view);
    requests_.Move(request, State::kPosted);
    return request.PrepareToPost(requests_);
  }
  [[gnu::noinline]] void Run(Request& request);
  bool StepRunning();

  const GroupInfo& group_;
  Requests& requests_;
  Transports& transports_;
  DeviceRequests& devices_;
  uint32_t kinds_posted_at_once_ = 0;
  int blockers_ = 0;
  std::vector<const plait_task*> batch_;
  Request* running_ = nullptr;  // It has the executor until it is released.
  Executor executor_;
  Team team_;
};

}  // namespace plait::core
