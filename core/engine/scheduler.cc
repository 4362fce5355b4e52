#include "core/engine/scheduler.h"

#include <cassert>
#include <utility>

#include "core/algorithms/algorithms.h"

namespace plait::core {

Scheduler::Scheduler(const GroupInfo& group, const EngineConfig& config, Requests& requests,
                     Transports& transports, DeviceRequests& devices)
    : group_(group),
      requests_(requests),
      transports_(transports),
      devices_(devices),
      executor_(group.rank),
      team_(executor_, group.rank, group.size, config.tuning,
            config.hosts ? &*config.hosts : nullptr) {
  Reserve(1);
  // A collective needs the executor if the core must check it, or its counts, or has two levels.
  const bool needs_executor = (config.tuning.check && !config.tuning.self_checking) || config.hosts;
  const bool tagged = (group.capabilities & PLAIT_CAPABILITY_TAGGED) != 0;
  for (size_t kind = 0; kind < kKinds.size(); ++kind) {
    const bool at_once = kKinds[kind].collective() ? !needs_executor && !kKinds[kind].counted()
                                                   : kKinds[kind].point_to_point() && tagged;
    kinds_posted_at_once_ |= uint32_t{at_once} << kind;
  }
}

void Scheduler::LinkBatch(std::span<Request* const> requests) const {
  bool in_batch = false;
  for (Request* request : requests) {
    request->joins_previous = in_batch && !request->collective();
    in_batch = !request->collective() && (in_batch || request->view.peer != group_.rank);
  }
}

void Scheduler::Schedule(Request& request) {
  if (request.device_op) [[unlikely]] {
    devices_.Start(request);
    requests_.Move(request, request.collective() ? State::kQueued : State::kOnDevice);
  } else if (transports_.IsToSelf(request.view)) {
    const plait_task* const task = PrepareToPost(request);
    transports_.loopback().Post({&task, 1});
  } else if (!request.collective() && MayPostAtOnce(request.view.kind)) {
    batch_.push_back(PrepareToPost(request));
  } else {
    requests_.Move(request, State::kQueued);
  }
}

void Scheduler::PostBatch() {
  if (batch_.empty()) return;
  transports_.Post(batch_);
  batch_.clear();
}

void Scheduler::StartNext() {
  assert(can_start() && running_ == nullptr);
  const Requests::SameState& queue = requests_.in<State::kQueued>();
  do {
    Request& request = *queue.front();
    BlockQueue(request);
    if (!request.collective()) {
      batch_.push_back(PrepareToPost(request));
    } else if (!request.device_op && MayPostAtOnce(request.view.kind) &&
               PostsAtOnce(request.view)) {
      PostAtOnce(request);
    } else {
      Run(request);
    }
  } while (!queue.empty() && queue.front()->joins_previous);
  PostBatch();
}

void Scheduler::Run(Request& request) {
  requests_.Move(request, State::kRunning);
  running_ = &request;
  try {
    executor_.Start(transports_, request.device_op ? devices_.HostRoutine(team_, request)
                                                   : RunCollective(team_, request.view));
  } catch (...) {
    executor_.Fail(Fault::FromException(group_.rank));
  }
  StepRunning();
}

bool Scheduler::StepRunning() {
  const bool stepped = executor_.Step();
  if (stepped && running_->device_op) devices_.last_activity = Clock::now();
  if (executor_.fault()) running_->fault = executor_.fault()->Copy();
  if (executor_.fault() || executor_.done()) requests_.Move(*running_, State::kReturned);
  return stepped;
}

void Scheduler::Release(Request& request) {
  if (std::exchange(request.blocks_queue, false)) --blockers_;
  if (running_ != &request) return;
  running_ = nullptr;
  executor_.Reset();
}

bool Scheduler::HoldsBuffers(const Request& request) const {
  if (request.held || (running_ == &request && executor_.holds_tasks())) return true;
  DeviceOp* const op = request.device_op.get();
  if (op == nullptr) return false;
  // The first collective of its launch may be running its check.
  if (op->coalesced && executor_.holds_tasks()) return true;
  const auto runs = [](const DeviceOp& each) { return each.runner != DeviceOp::Runner::kNone; };
  return runs(*op) || (op->check && runs(*op->check)) || !op->executor.StreamDrained();
}

}  // namespace plait::core
