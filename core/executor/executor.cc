#include "core/executor/executor.h"

#include <cassert>
#include <utility>

#include "core/settings/settings.h"

namespace plait::core {

plait_task& Executor::Add(const plait_task& task) {
  if (free_ == nullptr) free_ = &slots_.emplace_back();
  next_round_.push_back(&free_->view);
  Slot& slot = *std::exchange(free_, free_->next_free);
  ++held_;
  slot.view = task;
  slot.view.struct_size = sizeof(plait_task);
  slot.counter = rounds_ % kMaxRounds;
  slot.any_length = speculating_ || task.channel == kUserChannel;
  if (speculating_) {
    slot.view.tag = 1;
    slot.counter = kSpeculativeCounter;
  }
  slot.PrepareToPost(*this);
  return slot.view;
}

Executor::Round Executor::PostCounted(size_t counter) {
  assert(unfinished_[counter] == 0 && "too many rounds are in flight");
  for (const plait_task* task : next_round_)
    ++unfinished_[static_cast<Slot&>(Task::Of(task)).counter];
  speculating_ = false;
  transport_->Post(next_round_);
  next_round_.clear();
  return {this, counter};
}

Executor::Round Executor::Post() {
  return next_round_.empty() ? Round() : PostCounted(rounds_++ % kMaxRounds);
}

Executor::Round Executor::PostLocal(const plait_task& task, std::span<const int> ranks,
                                    std::function<void()> on_success) {
  assert(next_round_.empty());
  local_ranks_ = ranks;
  on_local_success_ = std::move(on_success);
  auto& slot = static_cast<Slot&>(Task::Of(&Add(task)));
  slot.view.channel = kLocalChannel;
  slot.counter = kLocalCounter;
  return PostCounted(kLocalCounter);
}

Executor::Round Executor::Until(std::function<bool()> condition) {
  condition_ = std::move(condition);
  return {this, kNoCounter};
}

Bytes Executor::HostScratch(uint64_t bytes) {
  if (scratch_used_ == scratch_.size()) scratch_.emplace_back();
  std::vector<std::byte>& buffer = scratch_[scratch_used_++];
  if (buffer.size() < bytes) buffer = std::vector<std::byte>(bytes);
  return {buffer.data(), bytes};
}

uint64_t Executor::host_scratch_bytes() const {
  uint64_t bytes = 0;
  for (const std::vector<std::byte>& buffer : scratch_) bytes += buffer.size();
  return bytes;
}

bool Executor::StreamReady() try { return stream_->Ready(); } catch (...) {
  NoteException();
  return false;
}

bool Executor::StreamDrained() try { return stream_->Drained(); } catch (...) {
  NoteException();
  return false;
}

// On the host the exception is most often a mismatch, which every rank must word alike.
void Executor::NoteException() {
  if (!fault_) fault_ = Fault::FromException(stream_ != nullptr ? rank_ : -1);
}

void Executor::Fail(const Fault& fault) {
  if (!fault_ && !done()) fault_ = fault.Copy();
  if (wake) wake();
}

void Executor::OnEnqueued(Task& task) {
  if (task.view.provider == nullptr) return;
  size_t& counter = static_cast<Slot&>(task).counter;
  if (counter != kNoCounter) --unfinished_[std::exchange(counter, kNoCounter)];
  if (wake) wake();
}

plait_outcome Executor::InGroup(const Slot& slot, plait_outcome outcome) const {
  const std::span<const int> ranks = slot.counter == kLocalCounter ? local_ranks_ : transport_ranks;
  if (static_cast<size_t>(outcome.peer) < ranks.size()) outcome.peer = ranks[outcome.peer];
  return outcome;
}

void Executor::OnFailing(Task& task, const plait_outcome& outcome) {
  if (!fault_) {
    fault_ = Fault::FromOutcome(task.view, InGroup(static_cast<Slot&>(task), outcome), rank_);
  }
  if (wake) wake();
}

void Executor::OnComplete(Task& task, const plait_outcome& outcome) {
  auto& slot = static_cast<Slot&>(task);
  slot.next_free = std::exchange(free_, &slot);
  --held_;
  if (slot.counter != kNoCounter) --unfinished_[slot.counter];
  if (wake) wake();
  if (fault_) return;
  if (outcome.status != PLAIT_OK) {
    fault_ = Fault::FromOutcome(task.view, InGroup(slot, outcome), rank_);
  } else if (task.view.kind == PLAIT_RECV) {
    received = {InGroup(slot, outcome).peer, outcome.bytes};
    if (outcome.bytes != task.view.count && !slot.any_length) {
      fault_ = Fault::FromWrongLength(task.view, outcome, rank_);
    }
  } else if (slot.counter == kLocalCounter && on_local_success_) {
    try {
      on_local_success_();
    } catch (...) {
      NoteException();
    }
  }
}

void Executor::Start(Transport& transport, Routine routine) {
  assert(!holds_tasks());
  transport_ = &transport;
  rounds_ = 0;
  routine_ = std::move(routine);
  suspended_ = routine_.handle();
}

bool Executor::Step() {
  int resumes = 0;
  for (; resumes < kMaxResumesPerStep && can_step(); ++resumes) {
    condition_ = nullptr;
    std::exchange(suspended_, nullptr).resume();
    if (routine_.handle().done()) OnRoutineEnd();
  }
  return resumes != 0;
}

void Executor::OnRoutineEnd() {
  try {
    routine_.await_resume();
    // An operation that posted nothing still ends only after its stream has reached it.
    if (stream_ != nullptr && rounds_ == 0) stream_->MarkBusy();
  } catch (...) {
    NoteException();
    // It may have thrown halfway through building a round.
    for (const plait_task* view : std::exchange(next_round_, {})) Task::Of(view).Complete({});
  }
  // Records the stream's event now, before the user enqueues more.
  if (stream_ != nullptr) StreamDrained();
}

void Executor::Reset() {
  assert(!holds_tasks());
  routine_ = {};
  suspended_ = nullptr;
  awaited_ = kNoCounter;
  fault_.reset();
  condition_ = nullptr;
  unfinished_ = {};
  speculating_ = false;
  scratch_used_ = 0;
}

}  // namespace plait::core
