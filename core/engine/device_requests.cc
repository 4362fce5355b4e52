#include "core/engine/device_requests.h"

#include <memory>
#include <utility>

#include "core/abi/guard.h"
#include "core/abi/sized.h"
#include "core/algorithms/algorithms.h"
#include "core/registry/registry.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

using Runner = DeviceOp::Runner;

// The device's fault is reported only after the check, since a mismatch would explain it better.
Routine CheckAndAwaitDevice(Team& team, DeviceOp& op, bool confirms) {
  // Those of one launch end together, so all are checked before the first is waited for.
  if (team.tuning().check && !op.coalesced) {
    for (const DeviceOp* each = &op; each != nullptr; each = each->next_coalesced) {
      co_await CheckCollective(team, each->task);
    }
  }
  op.awaits_check = false;
  co_await team.executor().Until(
      [&op] { return op.runner == Runner::kNone || op.executor.fault().has_value(); });
  if (op.executor.fault()) co_return team.executor().Fail(*op.executor.fault());
  if (confirms) co_await CompareCalls(team, op.task);
}

std::unique_ptr<DeviceOp> MakeCheck(const DeviceOp& op, const GroupInfo& group) {
  return std::make_unique<DeviceOp>(op.stream.device(), op.task, group, 0, false);
}

}  // namespace

DeviceRequests::DeviceRequests(const Backend& backend, const DeviceTransport& transport,
                               const GroupInfo& group, const EngineConfig& config,
                               const std::shared_ptr<Membership>& membership, Requests& requests,
                               Transports& transports)
    : backend_(backend),
      group_(group),
      config_(config),
      requests_(requests),
      transports_(transports),
      device_backend_(backend.Has(PLAIT_CAPABILITY_ON_DEVICE) ? &backend : nullptr),
      opened_backend_(transport ? backend.name() : ""),
      agreement_(*membership),
      queues_(*this, transport),
      staging_(*this),
      abort_barrier_(membership) {}

// Null if the memory is to be staged.
const Backend* DeviceRequests::BackendFor(const plait_memory_provider* provider) const {
  if (device_backend_ != nullptr && device_backend_->provider() == provider) return device_backend_;
  if (backend_.Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    core::Fail(PLAIT_ERROR_UNSUPPORTED, "the backend ", backend_.name(), " moves only its own ",
               backend_.provider()->name, " memory; name its provider, or use the backend auto");
  }
  const Backend* owner = config_.finds_device_backend ? FindDeviceBackend(provider) : nullptr;
  const std::string& taken = device_backend_ != nullptr ? device_backend_->name() : opened_backend_;
  if (owner != nullptr && !taken.empty() && taken != owner->name()) {
    core::Fail(PLAIT_ERROR_UNSUPPORTED, "the group already moves device memory with ", taken,
               "; make another for ", owner->name());
  }
  return owner;
}

void DeviceRequests::Bind(const Backend& plugin, int device) {
  int bound = bound_device();
  if (bound < 0) {
    const bool may_choose = config_.follows_first_device && opened_backend_.empty();
    bound = may_choose ? device : config_.device.Resolve(plugin.provider());
  }
  if (device != bound) {
    core::Fail(PLAIT_ERROR_INVALID, "it is on device ", device,
               ", but the group is bound to device ", bound,
               "; use another group, created with the option device=", device);
  }
  bound_device_.store(bound, std::memory_order_relaxed);
  device_backend_ = &plugin;
}

DeviceChoice DeviceRequests::Choice() const {
  return bound_device() < 0 ? config_.device : DeviceChoice{bound_device()};
}

// `plugin` is null if the operation would be staged.
void DeviceRequests::CheckCapturable(const Backend* plugin, const Device& device,
                                     const plait_task& task) {
  const auto refuse = [](const auto&... why) {
    core::Fail(PLAIT_ERROR_UNSUPPORTED, "its stream is being captured into a graph, but ", why...,
               "; call it outside the capture");
  };
  if (plugin == nullptr) return refuse("its memory would be staged through the host");
  if (!plugin->Has(PLAIT_CAPABILITY_CAPTURE)) refuse(plugin->name(), " lacks that capability");
  if (!kKinds[task.kind].reduces || IsEmpty(task, group_.size)) return;
  const DeviceQueue& whole = queues_.whole();
  const OpenTransport asked = whole.open() ? OpenTransport(whole.transport())
                                           : OpenTransport::Of(plugin->plugin(), nullptr);
  const void* const nothing = nullptr;
  if (asked.Supports(task) || device.Reduce(task, {&nothing, 1}, {}, 1, task.scale)) return;
  refuse("this reduction of ", kTypes[task.type].name, " runs on the host");
}

const Backend* DeviceRequests::Prepare(const plait_op& op, Request& request,
                                       const Request* previous) {
  const Backend* const plugin = BackendFor(op.provider);
  GroupInfo group = group_;
  if (plugin != nullptr) group.capabilities = plugin->plugin().capabilities;
  plait_task& task = request.view;
  Validate(op, group, task, request.layout);
  Device& device = Device::Of(op.provider, op.device);
  const bool to_self = transports_.IsToSelf(task);
  if (plugin == nullptr && !request.collective() && !to_self &&
      !backend_.Has(PLAIT_CAPABILITY_TAGGED)) {
    core::Fail(PLAIT_ERROR_UNSUPPORTED, "to send or receive ", op.provider->name,
               " memory through the host takes the tagged capability, which the backend lacks");
  }
  if (plugin != nullptr) Bind(*plugin, op.device);
  const bool staged = plugin == nullptr || to_self;
  if (const uint64_t capture = device.CaptureOf(task.stream); capture != 0) {
    CheckCapturable(staged ? nullptr : plugin, device, task);
    task.capture = capture;
  }
  request.form = staged ? Form::kStaged : Form::kOnDevice;
  request.device_op =
      std::make_unique<DeviceOp>(device, task, group, config_.tuning.stage_bytes, staged);
  if (staged) return nullptr;

  DeviceOp& made = *request.device_op;
  if (op.hooks != nullptr) made.stream.hooks = ReadSized(op.hooks, "plait_op_hooks");
  made.stream.hooks_context = op.hooks_context;
  made.coalesced = op.coalesce != 0 && plugin->Has(PLAIT_CAPABILITY_COALESCING) &&
                   !config_.strict_check && request.collective() && previous != nullptr &&
                   previous->collective() && previous->form == Form::kOnDevice &&
                   previous->view.stream == task.stream;
  if (made.coalesced) previous->device_op->next_coalesced = &made;
  if (!tagged() && (plugin->plugin().needs & PLAIT_NEEDS_CONFIRMATION) != 0) abort_barrier_.Arm();
  if (!request.collective() && !tagged()) {
    if (queues_.FindPair(task.peer) != nullptr) return nullptr;
    queues_.AddPair(group_.rank, task.peer,
                    config_.open_device(plugin->name(), Choice(), task.peer));
    return nullptr;
  }
  if (!opened_backend_.empty()) return nullptr;
  Open(plugin->name());
  // Every rank calls a collective, and so opens the plugin unasked.
  return request.collective() ? nullptr : plugin;
}

void DeviceRequests::Open(const std::string& backend) {
  if (!opened_backend_.empty() || !(config_.finds_device_backend || device_backend_ != nullptr)) {
    return;
  }
  queues_.whole().SetOpening(config_.open_device(backend, Choice(), std::nullopt));
  opened_backend_ = backend;
}

void DeviceRequests::Start(Request& request) {
  DeviceOp& op = *request.device_op;
  if (request.form == Form::kStaged) {
    if (request.collective()) return;
    if (transports_.IsToSelf(op.task)) return staging_.Add(op, transports_.loopback());
    return staging_.Add(op, transports_);
  }
  if (!request.collective() && !tagged()) return StartInPair(request);
  if (request.collective() && !op.coalesced) {
    // A capture is in no hurry, and a graph should get nothing that the ranks disagree on.
    op.awaits_check = config_.strict_check || op.task.capture != 0;
    if (!op.awaits_check && config_.tuning.check && group_.size > 1) agreement_.AddCollective(op);
  }
  // Without tags, kernels block their streams, so the order of launches matters across groups.
  if (!tagged()) {
    if (!op.coalesced) last_ticket_ = op.stream.device().NextTicket();
    op.launch_slot.emplace(op.stream.device(), last_ticket_, op.task);
  }
  queues_.whole().Add(op, tagged());
}

void DeviceRequests::StartInPair(Request& request) {
  DeviceOp& op = *request.device_op;
  Device& device = op.stream.device();
  // The user's batch may mix host and device memory.
  for (const Request* at = &request; at->joins_previous && !op.batch;) {
    at = requests_.pending().Before(*at);
    if (at->device_op) op.batch = at->device_op->batch;
  }
  if (!op.batch) {
    op.batch = std::make_shared<MessageBatch>(MessageBatch{device.NextTicket(), op.task.peer});
  }
  op.batch->has_several_peers |= op.task.peer != op.batch->first_peer;
  if (config_.tuning.check && op.task.capture == 0) agreement_.AddMessage(op);
  op.launch_slot.emplace(device, op.batch->ticket, op.task);
  op.check = MakeCheck(op, group_);
  staging_.Compare(op, transports_, NeedsConfirmation(op));
  queues_.AddToPair(op);
}

// A captured operation has moved no data yet.
bool DeviceRequests::NeedsConfirmation(const DeviceOp& op) const {
  return (device_backend_->plugin().needs & PLAIT_NEEDS_CONFIRMATION) != 0 && op.task.capture == 0;
}

Routine DeviceRequests::HostRoutine(Team& team, Request& request) const {
  DeviceOp& op = *request.device_op;
  if (request.form == Form::kStaged) return RunStaged(team, op);
  return CheckAndAwaitDevice(team, op, NeedsConfirmation(op));
}

void DeviceRequests::BeforeAbort(const Fault& fault) {
  failure_callback_.Run(fault.status, fault.message);
  abort_barrier_.Pass(fault.status, fault.message, ScopeOfAbort());
}

void DeviceRequests::Fail(const Fault& fault) {
  if (bound_device() >= 0) BeforeAbort(fault);
  queues_.Fail(fault);
}

bool DeviceRequests::Progress(Time now) {
  bool moved = queues_.busy() && queues_.Progress(true);
  if (staging_.busy()) moved |= staging_.Progress();
  if (moved) last_activity = now;
  return moved;
}

void DeviceRequests::ProgressAfterPost() {
  Guard([&] {
    if (queues_.busy()) queues_.Progress(false);
    if (staging_.busy()) staging_.Progress();
  });
}

void DeviceRequests::OnStarting(DeviceOp& op) {
  const auto starting = op.stream.hooks.starting;
  if (starting != nullptr && !tagged()) starting(op.stream.hooks_context);
}

void DeviceRequests::OnEnqueued(DeviceOp& op) {
  if (op.task.capture != 0) {
    replays_.Add(op.stream.device(), op.task);
    failure_callback_.has_graphs = true;
  }
  const auto enqueued = op.stream.hooks.enqueued;
  if (enqueued != nullptr && !tagged()) enqueued(op.stream.hooks_context);
  Request::Of(op.task).visible_state.store(PLAIT_ENQUEUED, std::memory_order_release);
}

// The failure handler finds the cause, tells the other ranks, and only then aborts the plugin.
void DeviceRequests::OnFault(DeviceOp& op) {
  Request& request = Request::Of(op.task);
  // CheckAndAwaitDevice reports a collective's.
  if (request.collective() || request.fault) return;
  request.fault = op.executor.fault()->Copy();
  requests_.Move(request, State::kReturned);
}

// `op` is a request's own, or its check.
void DeviceRequests::OnFinished(DeviceOp& op) {
  Request& request = Request::Of(op.task);
  DeviceOp& own = *request.device_op;
  const bool was_in_queue = std::exchange(op.runner, Runner::kNone) == Runner::kDeviceQueue;
  if (const std::optional<Fault>& fault = op.executor.fault()) {
    // Its stream has gone on, so the application cannot wait until the cause is known.
    if (was_in_queue && request.visible_state == PLAIT_ENQUEUED) {
      failure_callback_.Run(fault->status, fault->message);
    }
    return OnFault(op);
  }
  if (request.collective() || request.fault) return;
  if (was_in_queue) AdvanceCheck(op);
  if (request.fault || own.runner != Runner::kNone ||
      (own.check && own.check->runner != Runner::kNone)) {
    return;
  }
  // The plugin cannot vouch for a message whose check was never run.
  if (request.failure && request.form == Form::kOnDevice && !own.check && NeedsConfirmation(own)) {
    return;
  }
  if (request.view.kind == PLAIT_RECV) {
    request.result.source = own.executor.received.source;
    request.result.bytes = own.executor.received.bytes;
  }
  requests_.Move(request, State::kReturned);
}

// For a send or receive that the plugin has finished.
void DeviceRequests::AdvanceCheck(DeviceOp& op) {
  if (op.check) return Staging::EndWait(*op.check);
  if (!NeedsConfirmation(op) || Request::Of(op.task).failure) return;
  try {
    op.check = MakeCheck(op, group_);
    staging_.Confirm(op, transports_);
  } catch (...) {
    op.executor.fault() = Fault::FromException(group_.rank);
    OnFault(op);
  }
}

}  // namespace plait::core
