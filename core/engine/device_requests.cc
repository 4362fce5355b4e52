#include "core/engine/device_requests.h"

#include <memory>
#include <utility>

#include "core/abi/guard.h"
#include "core/algorithms/algorithms.h"
#include "core/registry/registry.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

using Runner = DeviceOp::Runner;

// The device's fault is reported only after the check, since a mismatch would explain it better.
Routine CheckAndAwaitDevice(Team& team, DeviceOp& op, bool confirms) {
  if (team.tuning().check) co_await CheckCollective(team, op.task);
  op.awaits_check = false;
  co_await team.executor().Until([&op] { return op.runner == Runner::kNone; });
  if (op.executor.fault()) co_return team.executor().Fail(*op.executor.fault());
  if (confirms) co_await CompareCalls(team, op.task);
}

}  // namespace

DeviceRequests::DeviceRequests(const Backend& backend, const DeviceTransport& transport,
                               const GroupInfo& group, const EngineConfig& config,
                               Requests& requests, Transports& transports)
    : backend_(backend),
      group_(group),
      config_(config),
      requests_(requests),
      transports_(transports),
      device_backend_(backend.Has(PLAIT_CAPABILITY_ON_DEVICE) ? &backend : nullptr),
      opened_backend_(device_backend_ != nullptr ? backend.name() : ""),
      queue_(*this, transport),
      staging_(*this) {}

// Null if the memory is to be staged.
const Backend* DeviceRequests::BackendFor(const plait_memory_provider* provider) const {
  if (device_backend_ != nullptr && device_backend_->provider() == provider) return device_backend_;
  if (backend_.Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    Fail(PLAIT_ERROR_UNSUPPORTED, "the backend ", backend_.name(), " moves only its own ",
         backend_.provider()->name, " memory; name its provider, or use the backend auto");
  }
  const Backend* owner = config_.open_device ? FindDeviceBackend(provider) : nullptr;
  if (owner != nullptr && !opened_backend_.empty() && opened_backend_ != owner->name()) {
    Fail(PLAIT_ERROR_UNSUPPORTED, "the group already moves device memory with ", opened_backend_,
         "; make another for ", owner->name());
  }
  return owner;
}

const Backend* DeviceRequests::Prepare(const plait_op& op, Request& request) {
  const Backend* const plugin = BackendFor(op.provider);
  GroupInfo group = group_;
  if (plugin != nullptr) group.capabilities = plugin->plugin().capabilities;
  Validate(op, group, request.view, request.layout);
  Device& device = Device::Of(op.provider, op.device);
  const bool to_self = transports_.IsToSelf(request.view);
  if (plugin == nullptr && !request.collective() && !to_self &&
      !backend_.Has(PLAIT_CAPABILITY_TAGGED)) {
    Fail(PLAIT_ERROR_UNSUPPORTED, "to send or receive ", op.provider->name,
         " memory through the host takes the tagged capability, which the backend lacks");
  }
  if (plugin != nullptr) {
    if (bound_device_ < 0 || plugin != device_backend_) {
      bound_device_ = config_.device.Resolve(op.provider);
    }
    if (op.device != bound_device_) {
      Fail(PLAIT_ERROR_INVALID, "it is on device ", op.device,
           ", but the group is bound to device ", bound_device_,
           "; create the group with the option device=", op.device);
    }
    device_backend_ = plugin;
  }
  const bool staged = plugin == nullptr || to_self;
  request.form = staged ? Form::kStaged : Form::kOnDevice;
  request.device_op =
      std::make_unique<DeviceOp>(device, request.view, group, config_.tuning.stage_bytes, staged);
  if (staged || !opened_backend_.empty()) return nullptr;
  Open(plugin->name());
  // Every rank calls a collective, and so opens the plugin unasked.
  return request.collective() ? nullptr : plugin;
}

void DeviceRequests::Open(const std::string& backend) {
  if (!config_.open_device || !opened_backend_.empty()) return;
  queue_.SetOpening(config_.open_device(backend));
  opened_backend_ = backend;
}

void DeviceRequests::Start(Request& request) {
  DeviceOp& op = *request.device_op;
  if (request.form == Form::kStaged) {
    if (request.collective()) return;
    if (transports_.IsToSelf(op.task)) return staging_.Add(op, transports_.loopback());
    return staging_.Add(op, transports_);
  }
  op.awaits_check = request.collective() && config_.strict_check;
  // The user's batch may mix host and device memory.
  for (const Request* at = &request; at->joins_previous && !op.joins_previous;) {
    at = requests_.pending().Before(*at);
    op.joins_previous = at->form == Form::kOnDevice;
  }
  queue_.Add(op, device_backend_->Has(PLAIT_CAPABILITY_TAGGED));
}

bool DeviceRequests::NeedsConfirmation() const {
  return (device_backend_->plugin().needs & PLAIT_NEEDS_CONFIRMATION) != 0;
}

Routine DeviceRequests::HostRoutine(Team& team, Request& request) const {
  if (request.form == Form::kStaged) return RunStaged(team, *request.device_op);
  return CheckAndAwaitDevice(team, *request.device_op, NeedsConfirmation());
}

bool DeviceRequests::Progress(Time now) {
  bool moved = queue_.busy() && queue_.Progress();
  if (staging_.busy()) moved |= staging_.Progress();
  if (moved) last_activity = now;
  return moved;
}

void DeviceRequests::ProgressAfterPost() {
  Guard([&] { Progress(last_activity = Clock::now()); });
}

void DeviceRequests::OnEnqueued(DeviceOp& op) {
  Request::Of(op.task).visible_state.store(PLAIT_ENQUEUED, std::memory_order_release);
}

void DeviceRequests::OnFinished(DeviceOp& op) {
  Request& request = Request::Of(op.task);
  const Runner runner = std::exchange(op.runner, Runner::kNone);
  if (request.collective()) return;  // CheckAndAwaitDevice takes it from here.
  if (op.executor.fault()) {
    request.fault = op.executor.fault()->Copy();
  } else if (runner == Runner::kDeviceQueue &&
             (NeedsConfirmation() || !device_backend_->Has(PLAIT_CAPABILITY_TAGGED))) {
    // Without tags, it might have been paired with part of a mismatched collective.
    if (request.failure) return;
    try {
      return staging_.Confirm(op, transports_);
    } catch (...) {
      request.fault = Fault::FromException(group_.rank);
    }
  }
  if (request.view.kind == PLAIT_RECV) {
    request.result.source = op.executor.received.source;
    request.result.bytes = op.executor.received.bytes;
  }
  requests_.Move(request, State::kReturned);
}

}  // namespace plait::core
