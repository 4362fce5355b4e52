#include "core/device/device_queue.h"

#include <iterator>
#include <ranges>
#include <utility>

#include "core/abi/guard.h"
#include "core/operation/traits.h"
#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {

void DeviceQueue::Add(DeviceOp& op, bool tagged) {
  if (failed_) {
    launched_.push_back(&op);
    op.executor.Fail(*fault_);
    op.launch_slot.reset();
  } else if (tagged && IsPointToPoint(op.task.kind)) {
    independent_.Add(op);
  } else {
    waiting_.push_back(&op);
  }
  op.runner = DeviceOp::Runner::kDeviceQueue;
}

bool DeviceQueue::Progress(bool polls) {
  bool moved = false;
  try {
    if (!open() && !fault_) TakeOpened();
    if (open()) moved = Launch(polls);
  } catch (...) {
    const Fault fault = Fault::FromException(-1);
    if (open()) owner_.BeforeAbort(fault);
    Fail(fault);
    // Even if the device cannot be selected, the plugin must give its tasks back.
    if (open()) {
      PostBatch();
      transport_.Progress();
    }
  }
  return (polls && RetireFinished()) || moved;
}

void DeviceQueue::NoteFault(DeviceOp& op) {
  if (fault_) return;
  fault_ = op.executor.fault()->Copy();
  owner_.OnFault(op);
}

void DeviceQueue::TakeOpened() {
  const std::optional<DeviceTransport> opened = opening_->Take();
  if (!opened) return;
  const MutexLock lock(abort_mutex_);
  abortable_ = transport_ = *opened;
  if (aborted_) abortable_.Abort();
}

bool DeviceQueue::Launch(bool polls) {
  const Device::Selection selection(*transport_.device);
  bool moved = false;
  for (int steps = 0; steps < kMaxDeviceStepsPerPoll; ++steps) {
    bool stepped = StepFirstBatch();
    PostBatch();
    independent_.ForEachReady([&](DeviceOp& op) { stepped |= Step(op); });
    PostBatch();
    if (polls) stepped |= transport_.Progress();
    moved |= stepped;
    if (!stepped || (waiting_.empty() && !independent_.any_ready())) break;
  }
  return moved;
}

void DeviceQueue::Start(DeviceOp& op) {
  if (&op.stream.device() != transport_.device) {
    core::Fail(PLAIT_ERROR_INVALID, "two plugins have the name ", transport_.plugin->name,
               "; load one");
  }
  if (!op.batch) return op.executor.Start(*this, RunOnDevice(op, transport_.gate));
  Device::Pooled& branch = branches_[op.task.capture != 0 ? 1 : 0];
  if (op.batch->has_several_peers && !branch) branch = transport_.device->TakeStream();
  op.executor.transport_ranks = pair_;
  op.executor.Start(*this,
                    RunInPair(op, transport_.gate, op.task.peer == pair_[1] ? 1 : 0, branch.get()));
}

bool DeviceQueue::Step(DeviceOp& op) {
  if (fault_) return false;
  Executor& executor = op.executor;
  if (!executor.started()) Start(op);
  const bool stepped = executor.Step();
  if (executor.fault()) NoteFault(op);
  if (stepped && executor.done()) owner_.OnEnqueued(op);
  return stepped;
}

// Only what the plugin runs by itself is coalesced: the rounds of two algorithms must not mix.
bool DeviceQueue::Joins(const DeviceOp& previous, const DeviceOp& op) const {
  if (op.batch) return op.batch == previous.batch;
  return op.coalesced && Supports(previous.task) && Supports(op.task);
}

// A batch must be on its stream, or complete, before the next begins.
bool DeviceQueue::StepFirstBatch() {
  if (waiting_.empty() || fault_) return false;
  auto end = std::next(waiting_.begin());
  while (end != waiting_.end() && Joins(**std::prev(end), **end)) ++end;
  const std::ranges::subrange batch(waiting_.begin(), end);
  if (!waiting_.front()->executor.started()) {
    const auto has_turn = [](const DeviceOp* op) {
      return op->MayStart() && (!op->launch_slot || op->launch_slot->first());
    };
    if (!std::ranges::all_of(batch, has_turn)) return false;
    for (DeviceOp* op : batch) owner_.OnStarting(*op);
  }
  bool stepped = false;
  bool launched = true;
  for (DeviceOp* op : batch) {
    stepped |= Step(*op);
    launched &= op->executor.done();
  }
  if (!launched) return stepped;
  for (DeviceOp* op : batch) op->launch_slot.reset();
  launched_.splice(launched_.end(), waiting_, waiting_.begin(), end);
  return stepped;
}

void DeviceQueue::PostBatch() {
  if (!batch_.empty()) transport_.Post(batch_);
  batch_.clear();
}

// Without tags, and until there is a failure, operations end in order, so a poll tests one event.
bool DeviceQueue::RetireFinished() {
  const bool tagged = open() && (transport_.plugin->capabilities & PLAIT_CAPABILITY_TAGGED) != 0;
  bool any = independent_.Sweep([&](DeviceOp& op) { Retire(op); });
  for (auto next = launched_.begin(); next != launched_.end();) {
    const auto entry = next++;
    DeviceOp& op = **entry;
    if (op.Finished()) {
      launched_.erase(entry);
      Retire(op);
      any = true;
    } else if (op.executor.fault()) {
      NoteFault(op);
    } else if (!fault_ && !tagged) {
      break;
    }
  }
  return any;
}

void DeviceQueue::Retire(DeviceOp& op) {
  if (std::optional<Fault>& fault = op.executor.fault()) {
    NoteFault(op);
    // Later faults are only effects of the abort.
    fault = fault_->Copy();
  }
  owner_.OnFinished(op);
}

void DeviceQueue::Fail(const Fault& fault) {
  if (std::exchange(failed_, true)) return;
  if (!fault_) fault_ = fault.Copy();
  Abort();
  launched_.splice(launched_.end(), waiting_);
  for (DeviceOp* op : launched_) {
    op->executor.Fail(*fault_);
    op->launch_slot.reset();
  }
  independent_.WakeAll();
  independent_.ForEachReady([&](DeviceOp& op) { op.executor.Fail(*fault_); });
}

void DeviceQueue::Abort() {
  const MutexLock lock(abort_mutex_);
  aborted_ = true;
  abortable_.Abort();
}

void DeviceTransport::Close() {
  if (plugin == nullptr) return;
  std::optional<Device::Selection> selection;
  Guard([&] { selection.emplace(*device); });
  std::exchange(plugin, nullptr)->close(transport);
}

}  // namespace plait::core
