// The path of an operation on device memory. It has a work, which the lane, the relay or, for a
// staged collective, the engine's own routine runs. A collective in the lane also has its turn on
// the host, in which it is checked and awaited.
#include "core/abi/guard.h"
#include "core/algorithms/algorithms.h"
#include "core/device/staged_collective.h"
#include "core/engine/engine.h"
#include "core/os/process.h"
#include "core/registry/registry.h"

namespace plait::core {
namespace {

using Stage = Request::Stage;

Request& RequestOf(const Work& work) { return static_cast<Request&>(Task::Of(&work.task())); }

// A failure in the lane is told only after the check, since a mismatch would explain it better.
Routine Accompany(Context& context, Request& request, bool confirms) {
  if (context.tuning().check) co_await CheckCollective(context, request.view);
  request.work->awaits_check = false;
  co_await context.Until([&request] { return !request.work_is_out; });
  if (const std::optional<Fault>& fault = request.work->fault()) co_return context.Fail(*fault);
  if (confirms) co_await CompareCalls(context, request.view);
}

}  // namespace

// Null if the memory is to be staged.
const Backend* Engine::DeviceBackendFor(const plait_memory_provider* provider) {
  if (device_backend_ != nullptr && device_backend_->provider() == provider) return device_backend_;
  if (backend_.Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    Fail(PLAIT_ERROR_UNSUPPORTED, "the backend ", backend_.name(), " moves only its own ",
         backend_.provider()->name, " memory; name its provider, or use the backend auto");
  }
  const Backend* owner = settings_.open_device ? FindDeviceBackend(provider) : nullptr;
  if (owner != nullptr && !lane_backend_name_.empty() && lane_backend_name_ != owner->name()) {
    Fail(PLAIT_ERROR_UNSUPPORTED, "the group already moves device memory with ", lane_backend_name_,
         "; make another for ", owner->name());
  }
  return owner;
}

void Engine::PrepareOnDevice(const plait_op& op, Request& request) {
  if (op.provider == nullptr && (op.kind == PLAIT_BARRIER || request.form == Form::kSplit)) {
    return core::Validate(op, group_, request.view, request.layout);
  }
  const Backend* const carrier = DeviceBackendFor(op.provider);
  GroupInfo group = group_;
  if (carrier != nullptr) group.capabilities = carrier->plugin().capabilities;
  core::Validate(op, group, request.view, request.layout);
  Device& device = Device::Of(op.provider, op.device);
  const bool to_self = !request.collective() && op.peer == group.rank;
  if (carrier == nullptr && !request.collective() && !to_self &&
      !backend_.Has(PLAIT_CAPABILITY_TAGGED)) {
    Fail(PLAIT_ERROR_UNSUPPORTED, "to send or receive ", op.provider->name,
         " memory through the host takes the tagged capability, which the backend lacks");
  }
  if (carrier != nullptr) {
    if (bound_device_ < 0 || carrier != device_backend_) {
      bound_device_ = settings_.device.Among(op.provider);
    }
    if (op.device != bound_device_) {
      Fail(PLAIT_ERROR_INVALID, "it is on device ", op.device,
           ", but the group is bound to device ", bound_device_,
           "; create the group with the option device=", op.device);
    }
    device_backend_ = carrier;
  }
  const bool staged = carrier == nullptr || to_self;
  request.form = staged ? Form::kStaged : Form::kOnDevice;
  request.work = std::make_unique<Work>(device, request.view, group, settings_.stage_bytes, staged);
  if (staged || !lane_backend_name_.empty()) return;
  OpenLane(carrier->name());
  // A collective brings every rank here by itself.
  if (!request.collective())
    membership_->Announce(Event::Kind::kOpenDeviceRequest, PLAIT_OK, carrier->name());
}

void Engine::OpenLane(const std::string& backend) {
  lane_.Await(settings_.open_device(backend));
  lane_backend_name_ = backend;
}

void Engine::AnswerSummons() {
  const std::string backend = membership_->Read([](const EventLog& log) {
    return std::ranges::find(log.events(), Event::Kind::kOpenDeviceRequest, &Event::kind)->reason;
  });
  if (!settings_.open_device || !lane_backend_name_.empty()) return;
  if (Guard([&] { OpenLane(backend); }) != PLAIT_OK) Warn(Cat(ErrorPrefix(), LastError()));
}

void Engine::RouteOnDevice(Request& request) {
  Work& work = *request.work;
  const bool staged = request.form == Form::kStaged;
  request.stage = request.collective() ? Stage::kQueued : Stage::kWithDevice;
  if (request.collective()) queue_.Push(request);
  if (staged && request.collective()) return;

  work.awaits_check = request.collective() && settings_.strict_check;
  for (const Request* at = &request; !staged && at->joins_previous && !work.joins_previous;) {
    at = at->previous;
    work.joins_previous = at->form == Form::kOnDevice;
  }
  try {
    staged ? relay_.Add(work) : lane_.Add(work, device_backend_->Has(PLAIT_CAPABILITY_TAGGED));
    request.work_is_out = true;
  } catch (...) {
    FailToStart(request);
  }
}

bool Engine::NeedsConfirmation() const {
  return (device_backend_->plugin().needs & PLAIT_NEEDS_CONFIRMATION) != 0;
}

Routine Engine::HostRoutineOf(Request& request) {
  if (request.form == Form::kStaged) return RunStaged(context_, *request.work);
  if (request.form == Form::kOnDevice) return Accompany(context_, request, NeedsConfirmation());
  return RunCollective(context_, request.view);
}

bool Engine::AdvanceDevices(Time now) {
  bool moved = lane_.busy() && lane_.Progress();
  if (relay_.busy()) moved |= relay_.Progress();
  if (moved) devices_moved_ = now;
  return moved;
}

void Engine::OnWorkEnqueued(Work& work) {
  RequestOf(work).state.store(PLAIT_ENQUEUED, std::memory_order_release);
}

void Engine::OnWorkOver(Work& work) {
  Request& request = RequestOf(work);
  request.work_is_out = false;
  if (request.stage != Stage::kWithDevice) return;
  // Without tags, it might have met part of a collective on which the ranks disagree.
  if (request.form == Form::kOnDevice && !request.confirming && !work.fault() &&
      (NeedsConfirmation() || !device_backend_->Has(PLAIT_CAPABILITY_TAGGED))) {
    if (request.doom) return;
    try {
      relay_.Confirm(work);
      request.confirming = request.work_is_out = true;
    } catch (...) {
      FailToStart(request);
    }
    return;
  }
  request.stage = Stage::kReturned;
  if (work.fault()) request.fault = work.fault()->Copy();
  if (request.view.kind == PLAIT_RECV) {
    request.result.source = work.received.source;
    request.result.bytes = work.received.bytes;
  }
  returned_.Push(request);
}

// Whether a transfer in the relay could be called off before its peer knew of it.
bool Engine::Withdraw(Request& request) {
  Work& work = *request.work;
  const plait_task* const task = work.opening_task();
  return task != nullptr && transports_.Cancel(*task) && work.fault();
}

}  // namespace plait::core
