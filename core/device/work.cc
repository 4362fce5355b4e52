#include "core/device/work.h"

#include <utility>

#include "core/abi/guard.h"

namespace plait::core {

Work::Work(Device& device, const plait_task& task, const GroupInfo& group, uint64_t stage_bytes,
           bool staged)
    : device_(device),
      task_(task),
      rank_(group.rank),
      size_(group.size),
      stage_bytes_(stage_bytes),
      stream_(staged ? device.StagingStream() : task.stream),
      event_(device.BorrowEvent()),
      awaits_stream_(staged) {
  if (staged) device.Record(event_, task.stream);
}

void Work::Add(const plait_task& task, bool users) {
  next_round_.reserve(next_round_.size() + 1);
  Slot& slot = slots_.emplace_back();
  slot.position = std::prev(slots_.end());
  slot.users = users;
  slot.view = task;
  slot.view.struct_size = sizeof(plait_task);
  next_round_.push_back(slot.For(*this));
  ++unplaced_;
}

Work::Pause Work::Post() {
  if (!next_round_.empty()) {
    ++rounds_;
    carrier_->Post(next_round_);
    next_round_.clear();
  }
  return {{}, this};
}

Work::Pause Work::Until(std::function<bool()> condition) {
  condition_ = std::move(condition);
  return {{}, this};
}

Bytes Work::Scratch(Device::Place place, uint64_t bytes) {
  return {static_cast<std::byte*>(scratch_.emplace_back(device_.Borrow(place, bytes)).get()),
          bytes};
}

void Work::Copy(ConstBytes from, Bytes to) {
  if (from.empty() || from.data() == to.data()) return;
  unfenced_ = true;
  device_.Copy(from, to, stream_);
}

bool Work::Reduce(const plait_task& task, std::span<const void* const> inputs, Bytes output) {
  unfenced_ = true;
  return device_.Reduce(task, inputs, output);
}

void Work::NoteException() {
  const Error error = CurrentError();
  if (!fault_)
    fault_ = {error.status(), -1,
              TryFormat([&] { return Cat("on rank ", rank_, ", ", error.what()); })};
}

bool Work::Passed(bool& awaited) {
  try {
    if (awaited && !device_.Passed(event_)) return false;
  } catch (...) {
    NoteException();
  }
  awaited = false;
  return true;
}

bool Work::Ready() { return Passed(awaits_stream_); }

bool Work::Drained() {
  try {
    if (std::exchange(unfenced_, false)) {
      device_.Record(event_, stream_);
      awaits_copies_ = true;
    }
  } catch (...) {
    NoteException();
  }
  return Passed(awaits_copies_);
}

bool Work::Step() {
  if (!suspended_ || fault_ || unplaced_ != 0 || (condition_ && !condition_()) || fault_) {
    return false;
  }
  condition_ = nullptr;
  std::exchange(suspended_, nullptr).resume();
  if (!routine_.handle().done()) return true;
  try {
    routine_.await_resume();
    // Even with nothing to do, it follows its stream.
    unfenced_ |= rounds_ == 0;
  } catch (...) {
    NoteException();
    // It may have thrown halfway through building a round.
    for (const plait_task* view : std::exchange(next_round_, {})) OnComplete(Task::Of(view), {});
  }
  Drained();  // Before the user puts more on the stream.
  return true;
}

void Work::Halt(const Fault& fault) {
  if (!fault_ && !posted()) fault_ = fault.Copy();
}

void Work::OnEnqueued(Task& task) {
  if (std::exchange(static_cast<Slot&>(task).enqueued, true)) return;
  if (--unplaced_ == 0 && wake) wake();
}

void Work::OnComplete(Task& task, const plait_outcome& outcome) {
  OnEnqueued(task);
  const auto& slot = static_cast<Slot&>(task);
  if (!fault_ && outcome.status != PLAIT_OK) {
    fault_ = Fault::From(task.view, outcome, rank_);
  } else if (!fault_ && task.view.kind == PLAIT_RECV) {
    received = {outcome.peer, outcome.bytes};
    if (!slot.users && outcome.bytes != task.view.count) {
      fault_ = Fault::OfLength(task.view, outcome, rank_);
    }
  }
  slots_.erase(slot.position);
}

}  // namespace plait::core
