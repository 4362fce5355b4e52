// A request's way in: it is validated, numbered, given a deadline and scheduled.
#include <algorithm>
#include <utility>

#include "core/abi/guard.h"
#include "core/abi/sized.h"
#include "core/engine/engine.h"

namespace plait::core {

Time Engine::Submit(std::span<const plait_op* const> ops, std::span<Request* const> requests,
                    bool polls) {
  LightLock lock(mutex_);
  // Whoever sleeps on the group then polls it often anyway.
  const bool is_polled = devices_.queues().busy();
  PrepareAll(ops, requests);
  if (requests.size() > 1) scheduler_.LinkBatch(requests);
  for (Request* request : requests) {
    Number(*request);
    if (request->device_op) [[unlikely]] {
      Call call = request->call();
      call.coalesced = request->device_op->coalesced;
      call.continued = request->device_op->next_coalesced != nullptr;
      call.captured = request->view.capture != 0;
      request->fingerprint = Pack(call);
    }
    AddPending(*request);
  }
  if (!failures_.healthy() || new_events_.load(std::memory_order_relaxed)) [[unlikely]] {
    const Time posted = Clock::now();
    for (Request* request : requests) {
      request->posted = posted;
      failures_.ApplyEarlierFailure(*request);
    }
    Review(requests.front(), true);
  }
  for (Request* request : requests) {
    try {
      if (!request->failure) scheduler_.Schedule(*request);
    } catch (...) {
      Fault fault = Fault::FromException(group_.rank);
      failures_.Fail(*request, {fault.status, std::move(fault.message)});
    }
  }
  scheduler_.PostBatch();
  // A device operation is launched before its mismatch check starts, so the check delays nothing.
  if (devices_.busy()) devices_.ProgressAfterPost();
  if (scheduler_.can_start()) scheduler_.StartNext();

  // The clock is read only now, while the other ranks' data is on its way.
  const Time now = now_ = Clock::now();
  for (Request* request : requests) StartClock(*request);
  if (polls) {
    PollBriefly(transports_.load());
    // Otherwise what has just arrived would wait for one more poll of the network.
    if (!devices_.busy()) scheduler_.Step();
  }
  const bool collected = Collect();
  const bool only_launched =
      devices_.busy() && AfterDevicePost(requests) && is_polled && !collected;
  if (callbacks_due()) RunCallbacks();
  lock.unlock();
  if (!only_launched) sleepers.Wake();
  return now;
}

bool Engine::AfterDevicePost(std::span<Request* const> requests) {
  devices_.last_activity = now_;
  const auto is_launched = [](const Request* each) {
    return each->visible_state == PLAIT_ENQUEUED;
  };
  if (!std::ranges::all_of(requests, is_launched)) return false;
  const uint64_t pending = incomplete_.load(std::memory_order_relaxed);
  bool changed = false;
  // In a long burst, retiring earlier requests is cheapest here, where they are in the cache.
  if (pending >= kRetireInterval && ++posts_since_retiring_ >= kRetireInterval) {
    posts_since_retiring_ = 0;
    changed = devices_.Progress(now_);
    for (bool moved = true; moved; changed |= moved) {
      moved = transports_.Progress(transports_.load());
      moved |= scheduler_.Step();
      moved |= Collect();
      if (scheduler_.can_start()) {
        scheduler_.StartNext();
        moved = true;
      }
    }
    now_ = Clock::now();
  }
  if (pending < kMaxBurstRequests)
    burst_ends.store(now_ + kPostBurstGap, std::memory_order_relaxed);
  return !changed;
}

void Engine::PrepareAll(std::span<const plait_op* const> ops, std::span<Request* const> requests) {
  size_t i = 0;
  try {
    if (phase_.load(std::memory_order_relaxed) != Phase::kOpen) RefuseWhileClosing();
    CheckRoom(ops.size());
    for (; i < ops.size(); ++i) Prepare(ops[i], *requests[i], i > 0 ? requests[i - 1] : nullptr);
    scheduler_.Reserve(ops.size());
    requests_.deadlines.Reserve(incomplete_.load(std::memory_order_relaxed) + ops.size());
  } catch (...) {
    const Error error = CurrentError();
    UseUpNumbers(ops);
    const plait_op* op = i < ops.size() ? ops[i] : nullptr;
    Fail(error.status(), ErrorPrefix(),
         op != nullptr && Has(kKinds, op->kind) ? kKinds[op->kind].name : "an operation",
         ops.size() > 1 ? Cat(" at position ", i, " of a batch") : "",
         " was refused: ", error.what());
  }
}

void Engine::Prepare(const plait_op* given, Request& request, const Request* previous) {
  plait_op storage;
  const plait_op& op = ViewSized(given, "plait_op", storage);
  // A group whose plugin moves only device memory still has barriers and the core's own calls on
  // the host.
  if (op.provider == nullptr && (!device_only_ || op.kind == PLAIT_BARRIER ||
                                 NameOfOwnCall(request.form) != nullptr)) [[likely]] {
    core::Validate(op, group_, request.view, request.layout);
  } else if (const Backend* to_open = devices_.Prepare(op, request, previous)) {
    membership_->Announce(Event::Kind::kOpenDeviceRequest, PLAIT_OK, to_open->name());
  }
  request.timeout_ms = TimeoutOf(op);
  if (request.form == Form::kOnDevice) WatchOver(request);
  request.callback = op.callback;
  request.callback_context = op.callback_context;
}

// An operation whose kind cannot be read counts as a collective.
void Engine::UseUpNumbers(std::span<const plait_op* const> ops) {
  sequence_ += std::ranges::count_if(ops, [](const plait_op* op) {
    return op == nullptr || !Has(kKinds, op->kind) || IsCollective(op->kind);
  });
}

void Engine::Number(Request& request) {
  const bool collective = request.collective();
  if (collective) {
    membership_->Called(static_cast<int64_t>(++sequence_));
    request.view.fingerprint = &request.fingerprint;
  }
  request.fingerprint = Fingerprint(request.view, collective ? sequence_ : 0, request.form);
  if (request.view.kind == PLAIT_SEND) membership_->CountSends(1);
}

void Engine::AddPending(Request& request) {
  requests_.AddPending(request);
  transports_.CountPending(request.view, 1);
  AddTo(incomplete_, 1);
  if (request.callback != nullptr) AddTo(pending_callbacks_, 1);
}

void Engine::StartClock(Request& request) {
  request.posted = now_;
  requests_.deadlines.Add(request, After(now_, request.timeout_ms));
}

void Engine::SetTimeout(Request& request, uint64_t timeout_ms) {
  LightLock lock(mutex_);
  if (request.complete() || !Deadlines::Has(request) || request.failure) return;
  request.timeout_ms = timeout_ms;
  requests_.deadlines.Remove(request);
  requests_.deadlines.Add(request, After(Clock::now(), timeout_ms));
  lock.unlock();
  sleepers.Wake();  // A thread may be asleep until the old deadline.
}

}  // namespace plait::core
