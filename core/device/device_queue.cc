#include "core/device/device_queue.h"

#include <utility>

#include "core/abi/guard.h"
#include "core/operation/traits.h"
#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {

void DeviceQueue::Add(DeviceOp& op, bool tagged) {
  if (first_fault_) {
    launched_.push_back(&op);
    op.executor.Fail(*first_fault_);
  } else if (tagged && IsPointToPoint(op.task.kind)) {
    independent_.Add(op);
  } else {
    if (!tagged && !op.joins_previous) op.launch_slot.emplace(op.stream.device());
    waiting_.push_back(&op);
  }
  op.runner = DeviceOp::Runner::kDeviceQueue;
}

bool DeviceQueue::Progress() {
  bool moved = false;
  try {
    if (!open() && !first_fault_) TakeOpened();
    if (open()) moved = Launch();
  } catch (...) {
    Fail(Fault::FromException(-1));
    // Even if the device cannot be selected, the plugin must give its tasks back.
    if (open()) {
      PostBatch();
      transport_.Progress();
    }
  }
  return RetireFinished() || moved;
}

void DeviceQueue::TakeOpened() {
  const std::optional<DeviceTransport> opened = opening_->Take();
  if (!opened) return;
  const MutexLock lock(abort_mutex_);
  abortable_ = transport_ = *opened;
  if (aborted_) abortable_.Abort();
}

bool DeviceQueue::Launch() {
  const Device::Selection selection(*transport_.device);
  bool moved = false;
  for (int steps = 0; steps < kMaxDeviceStepsPerPoll; ++steps) {
    bool stepped = StepFirstBatch();
    PostBatch();
    independent_.ForEachReady([&](DeviceOp& op) { stepped |= Step(op); });
    PostBatch();
    if (new_fault_) Fail(*new_fault_);
    stepped |= transport_.Progress();
    moved |= stepped;
    if (!stepped || (waiting_.empty() && !independent_.any_ready())) break;
  }
  return moved;
}

bool DeviceQueue::Step(DeviceOp& op) {
  if (new_fault_ || first_fault_ || op.awaits_check) return false;
  Executor& executor = op.executor;
  if (!executor.started()) {
    if (&op.stream.device() != transport_.device) {
      core::Fail(PLAIT_ERROR_INVALID, "two plugins have the name ", transport_.plugin->name,
                 "; load one");
    }
    executor.Start(*this, RunOnDevice(op, transport_.gate));
  }
  const bool stepped = executor.Step();
  if (executor.fault()) new_fault_ = executor.fault()->Copy();
  if (stepped && executor.done()) owner_.OnEnqueued(op);
  return stepped;
}

// A batch must be on its stream, or complete, before the next begins.
bool DeviceQueue::StepFirstBatch() {
  if (waiting_.empty()) return false;
  std::optional<Device::LaunchSlot>& slot = waiting_.front()->launch_slot;
  if (slot && !slot->first()) return false;
  bool stepped = false;
  bool launched = true;
  auto end = waiting_.begin();
  for (; end != waiting_.end() && (end == waiting_.begin() || (*end)->joins_previous); ++end) {
    stepped |= Step(**end);
    launched &= (*end)->executor.done();
  }
  if (!launched) return stepped;
  slot.reset();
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
      Fail(*op.executor.fault());
    } else if (!first_fault_ && !tagged) {
      break;
    }
  }
  return any;
}

void DeviceQueue::Retire(DeviceOp& op) {
  if (std::optional<Fault>& fault = op.executor.fault()) {
    Fail(*fault);
    // Later faults are only effects of the abort.
    fault = first_fault_->Copy();
  }
  owner_.OnFinished(op);
}

void DeviceQueue::Fail(const Fault& fault) {
  if (first_fault_) return;
  first_fault_ = fault.Copy();
  Abort();
  launched_.splice(launched_.end(), waiting_);
  for (DeviceOp* op : launched_) {
    op->executor.Fail(*first_fault_);
    op->launch_slot.reset();
  }
  independent_.WakeAll();
  independent_.ForEachReady([&](DeviceOp& op) { op.executor.Fail(*first_fault_); });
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
