#include "core/engine/engine.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "core/abi/guard.h"
#include "core/abi/sized.h"
#include "core/os/process.h"
#include "core/progress/background.h"
#include "core/progress/wait.h"

namespace plait::core {
namespace {

// Only the lock's holder writes, so this needs no atomic addition.
void Add(std::atomic<uint64_t>& counter, int change) {
  counter.store(counter.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

}  // namespace

std::shared_ptr<Engine> Engine::Make(const Backend& backend, const Transports& transports,
                                     const DeviceTransport& on_device,
                                     const std::shared_ptr<Membership>& membership,
                                     EngineConfig config) {
  auto engine =
      std::make_shared<Engine>(backend, transports, on_device, membership, std::move(config));
  Background::Register(*engine, transports.needs_idle_progress());
  membership->Listen([raw = engine.get()](Event::Kind kind) { raw->OnEvent(kind); });
  return engine;
}

Engine::Engine(const Backend& backend, const Transports& transports,
               const DeviceTransport& on_device, std::shared_ptr<Membership> membership,
               EngineConfig config)
    : ProgressSource(config.spin),
      backend_(backend),
      config_(std::move(config)),
      group_{membership->rank(), membership->size(), backend.plugin().capabilities},
      device_only_(backend.Has(PLAIT_CAPABILITY_ON_DEVICE)),
      trace_directory_(Environment("PLAIT_TRACE_DIR")),
      membership_(std::move(membership)),
      transports_(transports),
      requests_(group_.rank),
      devices_(backend, on_device, group_, config_, requests_, transports_),
      scheduler_(group_, config_, requests_, transports_, devices_),
      failures_(group_, *membership_, requests_, transports_, devices_, scheduler_,
                std::bind_front(&Engine::DumpOnFailure, this)) {
  transports_.Connect(group_.rank, config_.hosts ? &*config_.hosts : nullptr);
}

std::string Engine::ErrorPrefix() const {
  return Cat("group ", Quote(config_.name), ", rank ", group_.rank, " of ", group_.size, ": ");
}

// ---- Accepting requests

Time Engine::Submit(std::span<const plait_op* const> ops, std::span<Request* const> requests,
                    bool polls) {
  LightLock lock(mutex_);
  PrepareAll(ops, requests);
  if (requests.size() > 1) scheduler_.LinkBatch(requests);
  for (Request* request : requests) {
    Number(*request);
    AddPending(*request);
  }
  if (!failures_.healthy() || new_events_.load(std::memory_order_relaxed)) [[unlikely]] {
    for (Request* request : requests) {
      request->posted = Clock::now();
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
  if (polls) PollBriefly(transports_.load());
  Collect();
  if (callbacks_due()) RunCallbacks();
  lock.unlock();
  sleepers.Wake();
  return now;
}

void Engine::PrepareAll(std::span<const plait_op* const> ops, std::span<Request* const> requests) {
  size_t i = 0;
  try {
    if (phase_.load(std::memory_order_relaxed) != Phase::kOpen) RefuseWhileClosing();
    CheckRoom(ops.size());
    for (; i < ops.size(); ++i) Prepare(ops[i], *requests[i]);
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

void Engine::Prepare(const plait_op* given, Request& request) {
  plait_op storage;
  const plait_op& op = ViewSized(given, "plait_op", storage);
  // A group whose plugin moves only device memory still has barriers and splits on the host.
  if (op.provider == nullptr &&
      (!device_only_ || op.kind == PLAIT_BARRIER || request.form == Form::kSplit)) [[likely]] {
    core::Validate(op, group_, request.view, request.layout);
  } else if (const Backend* to_open = devices_.Prepare(op, request)) {
    membership_->Announce(Event::Kind::kOpenDeviceRequest, PLAIT_OK, to_open->name());
  }
  request.timeout_ms = TimeoutOf(op);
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
  Add(incomplete_, 1);
  if (request.callback != nullptr) Add(pending_callbacks_, 1);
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

// ---- Progress

void Engine::PollBriefly(Transports::Load load) {
  const Requests::SameState& returned = requests_.in<State::kReturned>();
  for (int polls = PollsPerClockRead(); polls > 0 && returned.empty(); --polls) {
    if (transports_.Progress(load)) return;
  }
}

bool Engine::Advance(Time now) {
  LightLock lock(mutex_);
  if (closed()) return false;
  now_ = std::max(now_, now);
  bool changed = transports_.Progress(transports_.load());
  if (device_requested_.load(std::memory_order_relaxed)) OpenRequestedDevice();
  if (devices_.busy()) changed |= devices_.Progress(now_);
  changed |= scheduler_.Step();
  changed |= Collect();
  if (now_ >= requests_.deadlines.next()) [[unlikely]] {
    failures_.ExpireDeadlines(now_);
    changed |= Collect();
  }
  if (new_events_.load(std::memory_order_relaxed) || now_ >= failures_.review_at()) [[unlikely]] {
    Review(requests_.pending().front(), changed);
    changed |= Collect();
  }
  if (scheduler_.can_start()) {
    scheduler_.StartNext();
    Collect();
    changed = true;
  }
  if (callbacks_due()) [[unlikely]] {
    RunCallbacks();
    changed = true;
  }
  if (phase_ == Phase::kDraining && incomplete_ == 0) Release();
  lock.unlock();
  if (changed) sleepers.Wake();
  return changed;
}

std::optional<WaitSet> Engine::PrepareToSleep() {
  LightLock lock(mutex_);
  if (closed()) return WaitSet{kNever};
  if (new_events_ || device_requested_ || callbacks_due() || scheduler_.can_start() ||
      scheduler_.can_step()) {
    return std::nullopt;
  }
  WaitSet set{};
  const Transports::Armed armed = transports_.Arm(set.descriptors);
  if (armed == Transports::Armed::kHasWork) {
    // Arming may have consumed another sleeper's wake-up, so this thread must do the work.
    lock.unlock();
    Advance(Clock::now());
    return std::nullopt;
  }
  // An abort need not make a plugin's descriptor readable.
  const bool polls =
      armed == Transports::Armed::kMustPoll || !requests_.in<State::kFailing>().empty();
  const Time now = Clock::now();
  Clock::duration pause = polls ? kPollInterval : kMaxSleep;
  if (devices_.must_poll() || scheduler_.executor().must_poll()) {
    pause = std::clamp<Clock::duration>((now - devices_.last_activity) / kDevicePollDivisor,
                                        kMinDevicePollInterval, kPollInterval);
  }
  set.until = std::min({failures_.review_at(), requests_.deadlines.next(), now + pause});
  return set;
}

WaitSet Engine::IdleProgress(const Doorbell& bell) {
  const Time now = Clock::now();
  if (!mutex_.try_lock()) return {now + kIdleAfter};
  const LightLock lock(mutex_, std::adopt_lock);
  if (now - now_ < kIdleAfter) return {now + kIdleAfter};
  WaitSet set{kNever};
  if (closed()) return set;
  sleepers.Add(bell);
  // Whoever advances the pending requests polls the plugin anyway.
  if (incomplete_ != 0) return set;
  const Transports::Armed armed =
      transports_.Progress({}) ? Transports::Armed::kHasWork : transports_.Arm(set.descriptors);
  if (armed == Transports::Armed::kHasWork) set.until = now;
  if (armed == Transports::Armed::kMustPoll) set.until = now + kMaxSleep;
  return set;
}

// On the control mesh's thread, with the mesh's lock held.
void Engine::OnEvent(Event::Kind kind) {
  const bool opens_device = kind == Event::Kind::kOpenDeviceRequest;
  (opens_device ? device_requested_ : new_events_) = true;
  sleepers.Wake();
  // With tracing on, a rank that is stuck outside Plait, the likely culprit, must leave a dump too.
  if (trace_directory_ || opens_device) Background::Notify(*this, true);
}

void Engine::Review(Request* first, bool data_arriving) {
  const bool new_events = new_events_.exchange(false);
  now_ = Clock::now();
  failures_.Review(first, new_events, data_arriving, now_);
}

void Engine::OpenRequestedDevice() {
  device_requested_ = false;
  const std::string backend = membership_->Read([](const EventLog& log) {
    return std::ranges::find(log.events(), Event::Kind::kOpenDeviceRequest, &Event::kind)->reason;
  });
  try {
    devices_.Open(backend);
  } catch (...) {
    Warn(Cat(ErrorPrefix(), CurrentError().what()));
  }
}

// ---- Results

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
  const auto abort_cause = abort_cause_ ? std::optional(CopyOf(*abort_cause_)) : std::nullopt;
  lock.unlock();
  // An abort that is still waiting for the group's lock has caused the fault.
  abort_cause ? failures_.FailGroup(*abort_cause) : failures_.OnFault(request, now_);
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
  Add(incomplete_, -1);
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
    Add(pending_callbacks_, -1);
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

// ---- The flight recorder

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
