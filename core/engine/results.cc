// A request's way out: its result, its callback, and its entry in the flight recorder.
#include <algorithm>
#include <utility>
#include <vector>

#include "core/abi/guard.h"
#include "core/engine/engine.h"
#include "core/os/process.h"

namespace plait::core {

// Moves the returned requests on, and ends the failed ones that can end. Returns whether any moved.
bool Engine::Collect() {
  const Requests::SameState& returned = requests_.in<State::kReturned>();
  const bool any = !returned.empty();
  while (Request* request = returned.front()) {
    if (request->fault || request->truncated()) [[unlikely]] {
      CollectFault(*request);
    } else {
      Finish(*request, PLAIT_OK, {});
    }
  }
  return (!requests_.in<State::kFailing>().empty() && FinishFailed()) || any;
}

void Engine::CollectFault(Request& request) {
  if (!request.fault) {
    return Finish(request, PLAIT_ERROR_TRUNCATED, TryFormat([&] {
                    return Cat("rank ", request.result.source, " sent ", request.result.bytes,
                               " bytes, but there was room for ", request.room(),
                               "; post a larger receive");
                  }));
  }
  requests_.Move(request, request.failure ? State::kFailing : State::kFaulted);
  if (request.failure) return;
  MutexLock lock(abort_mutex_);
  const auto copy = [](const std::optional<Cause>& cause) {
    return cause ? std::optional(CopyOf(*cause)) : std::nullopt;
  };
  const std::optional<Cause> of_group = copy(abort_cause_);
  const std::optional<Cause> of_device = copy(device_abort_cause_);
  lock.unlock();
  // An abort that did not have the group's lock has caused the fault.
  if (of_group) return failures_.FailGroup(*of_group);
  if (of_device && request.form == Form::kOnDevice) return failures_.Fail(request, *of_device);
  failures_.OnFault(request, now_);
}

bool Engine::FinishFailed() {
  const Requests::SameState& failing = requests_.in<State::kFailing>();
  bool any = false;
  for (Request* next = failing.front(); next != nullptr;) {
    Request& request = *std::exchange(next, failing.After(*next));
    if (scheduler_.HoldsBuffers(request)) continue;
    Finish(request, request.failure->status, request.failure->message);
    any = true;
  }
  return any;
}

void Engine::Finish(Request& request, plait_status status, std::string_view message) {
  scheduler_.Release(request);
  request.device_op.reset();
  requests_.RemovePending(request);
  transports_.CountPending(request.view, -1);
  SetStatus(request, status);
  if (status != PLAIT_OK) [[unlikely]] {
    failures_.OnReported(request);
    request.message = TryFormat(
        [&] { return Cat(ErrorPrefix(), Describe(request.call()), " failed: ", message); });
  }
  request.callback != nullptr ? requests_.Move(request, State::kCallback) : Complete(request);
}

// Also tells the membership, shm and the flight recorder.
void Engine::SetStatus(Request& request, plait_status status) {
  if (request.view.kind == PLAIT_SEND) membership_->CountSends(-1);
  if (request.collective() && status == PLAIT_OK) {
    const auto sequence = static_cast<int64_t>(request.call().sequence);
    membership_->Finished(sequence);
    transports_.PublishFinished(sequence);
  }
  recorder_.Add(RecordOf(request, status));
  request.result.status = status;
}

void Engine::Complete(Request& request) {
  AddTo(incomplete_, -1);
  requests_.Move(request, State::kComplete);
}

// One thread at a time runs a group's callbacks, and only those that were due when it began. So a
// chain of callbacks neither deepens the stack nor keeps the thread forever.
void Engine::RunCallbacks() {
  callback_thread_ = std::this_thread::get_id();
  const Requests::SameState& due = requests_.in<State::kCallback>();
  for (const Request* last = due.back(); last != nullptr;) {
    Request& request = *due.front();
    if (&request == last) last = nullptr;
    AddTo(pending_callbacks_, -1);
    mutex_.unlock();
    sleepers.Wake();
    if (request.result.status != PLAIT_OK) SetError(request.result.status, request.message);
    if (Guard([&] { request.callback(request.callback_context, &request.result); }) != PLAIT_OK) {
      Guard([] { Warn(Cat("a completion callback threw: ", LastError())); });
    }
    mutex_.lock();
    Complete(request);
  }
  callback_thread_ = {};
}

Record Engine::RecordOf(const Request& request, plait_status status) const {
  return {request.fingerprint, request.view.tag, status, request.posted,
          std::max(now_, request.posted)};
}

void Engine::Dump(const std::string& directory) {
  const LightLock lock(mutex_);
  const std::optional<Cause>& failure = failures_.collective_failure();
  DumpLocked(directory, failure ? failure->message : "");
}

void Engine::DumpOnFailure(const Cause& cause) {
  mutex_.AssertHeld();
  try {
    if (trace_directory_) DumpLocked(*trace_directory_, cause.message);
  } catch (...) {
    Guard([] { Warn(CurrentError().what()); });
  }
}

void Engine::DumpLocked(const std::string& directory, const std::string& failure) {
  std::vector<Record> pending;
  for (const Request* request = requests_.pending().front();
       request != nullptr && pending.size() < Recorder::kCapacity;
       request = requests_.pending().After(*request)) {
    pending.push_back(RecordOf(*request, PLAIT_PENDING));
  }
  recorder_.Dump(directory,
                 {config_.name, membership_->id(), backend_.name(), group_.rank, group_.size,
                  sequence_, failure},
                 pending);
}

}  // namespace plait::core
