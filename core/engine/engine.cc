#include "core/engine/engine.h"

#include <utility>

#include "core/abi/guard.h"
#include "core/abi/sized.h"
#include "core/algorithms/algorithms.h"
#include "core/algorithms/local.h"
#include "core/engine/background.h"
#include "core/engine/wait.h"
#include "core/operation/blocks.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

using Stage = Request::Stage;

// How long a plugin that offers nothing to sleep on is left unpolled.
constexpr auto kPollPause = 1ms;
// A device wakes nobody. Its work is noticed late by at most this share of the time that it took.
constexpr int kDeviceLateness = 64;
constexpr auto kShortestDevicePause = 20us;
// A rank that is stopped halfway through waking this one must not hold up its other transfers.
constexpr auto kLongestNap = 250ms;
// How long a group is left alone before it counts as idle. Watching a busy one would slow it.
constexpr auto kIdleAfter = 5ms;

[[gnu::cold, gnu::noinline]] void NoteFault(Request& request, const plait_outcome& outcome,
                                            int rank) {
  request.fault = Fault::From(request.view, outcome, rank);
}

}  // namespace

std::shared_ptr<Engine> Engine::Make(const Backend& backend, const Transports& transports,
                                     const DeviceTransport& on_device,
                                     std::shared_ptr<Membership> membership,
                                     EngineSettings settings) {
  auto engine = std::make_shared<Engine>(backend, transports, on_device, std::move(membership),
                                         std::move(settings));
  Background::Welcome(*engine, transports.needs_idle_progress());
  engine->membership_->Listen([raw = engine.get()](Event::Kind kind) { raw->OnNews(kind); });
  return engine;
}

Engine::Engine(const Backend& backend, const Transports& transports,
               const DeviceTransport& on_device, std::shared_ptr<Membership> membership,
               EngineSettings settings)
    : backend_(backend),
      settings_(std::move(settings)),
      group_{membership->rank(), membership->size(), backend.plugin().capabilities},
      trace_directory_(Environment("PLAIT_TRACE_DIR")),
      transports_(transports),
      membership_(std::move(membership)),
      peers_ended_(group_.size),
      losses_told_(group_.size),
      device_only_(backend.Has(PLAIT_CAPABILITY_ON_DEVICE)),
      device_backend_(device_only_ ? &backend : nullptr),
      lane_backend_name_(device_only_ ? backend.name() : ""),
      lane_(*this, on_device),
      relay_(*this, *this),
      context_(*this, group_.rank, group_.size, settings_.tuning, settings_.hosts) {
  transports_.Connect(group_.rank, settings_.hosts ? &*settings_.hosts : nullptr);
  transfers_.reserve(1);
  alone_.For(*this);
}

std::string Engine::ErrorPrefix() const {
  return Cat("group ", Quote(settings_.name), ", rank ", group_.rank, " of ", group_.size, ": ");
}

void Engine::RefuseForRoom(uint64_t count) {
  Fail(PLAIT_ERROR_LIMIT, "a group has at most ", kMaxPending,
       " pending operations; wait for some before posting ", count, " more");
}

Time Engine::Submit(std::span<const plait_op* const> ops, std::span<Request* const> requests) {
  Lock lock(mutex_);
  PrepareAll(ops, requests);
  return Admit(lock, requests, false);
}

void Engine::PrepareAll(std::span<const plait_op* const> ops, std::span<Request* const> requests) {
  size_t prepared = 0;
  try {
    if (closing_) RefuseWhileClosing();
    CheckRoom(ops.size());
    for (; prepared < ops.size(); ++prepared) Prepare(ops[prepared], *requests[prepared]);
    if (ops.size() > 1) transfers_.reserve(ops.size());
    deadlines_.Reserve(pending_count_.load(std::memory_order_relaxed) + ops.size());
  } catch (...) {
    Refuse(ops, prepared);
  }
}

Time Engine::Admit(Lock& lock, std::span<Request* const> requests, bool polls) {
  bool follows_transfer = false;
  for (Request* request : requests) {
    Accept(*request, follows_transfer);
    follows_transfer =
        !request->collective() && (follows_transfer || request->view.peer != group_.rank);
  }
  if (troubled_ || news_.load(std::memory_order_relaxed)) [[unlikely]] {
    now_ = Clock::now();
    for (Request* request : requests) request->posted = now_;
    Review(requests.front(), true);
  }
  for (Request* request : requests) Route(*request);
  PostTransfers();
  // Before its check, which then costs the operation nothing.
  if (devices_busy()) Guard([&] { AdvanceDevices(devices_moved_ = Clock::now()); });
  if (!queue_.empty()) StartQueued();

  // Read only now, while the other ranks' data is on its way.
  const Time now = now_ = Clock::now();
  for (Request* request : requests) StartClock(*request);
  if (polls) PollBriefly(load());
  Collect();
  UnlockAndNotify(lock, true);
  return now;
}

void Engine::PollBriefly(Transports::Load load) {
  if (!returned_.empty()) return;
  for (int polls = PollsPerLook(); polls > 0 && returned_.empty(); --polls) {
    if (transports_.Progress(load)) return;
  }
}

void Engine::Prepare(const plait_op* given, Request& request) {
  plait_op storage;
  const plait_op& op = ViewSized(given, "plait_op", storage);
  if (op.provider != nullptr || device_only_) [[unlikely]] {
    PrepareOnDevice(op, request);
  } else {
    core::Validate(op, group_, request.view, request.layout);
  }
  CopyTimeoutAndCallback(op, request);
}

void Engine::CopyTimeoutAndCallback(const plait_op& op, Request& request) const {
  request.timeout_ms = op.timeout_ms != 0 ? op.timeout_ms : settings_.timeout_ms;
  request.callback = op.callback;
  request.callback_context = op.callback_context;
}

// A call too garbled to tell is taken for a collective.
void Engine::UseUpNumbers(std::span<const plait_op* const> ops) {
  sequence_ += std::ranges::count_if(ops, [](const plait_op* op) {
    return op == nullptr || !Has(kKinds, op->kind) || !kKinds[op->kind].point_to_point();
  });
}

void Engine::Refuse(std::span<const plait_op* const> ops, size_t culprit) {
  const Error error = CurrentError();
  UseUpNumbers(ops);
  const plait_op* op = culprit < ops.size() ? ops[culprit] : nullptr;
  Fail(error.status(), ErrorPrefix(),
       op != nullptr && Has(kKinds, op->kind) ? kKinds[op->kind].name : "an operation",
       ops.size() > 1 ? Cat(" at position ", culprit, " of a batch") : "",
       " was refused: ", error.what());
}

void Engine::Accept(Request& request, bool follows_transfer) {
  Number(request);
  request.joins_previous = follows_transfer && !request.collective();
  request.For(*this);
  Enlist(request);
  if (!troubled_) return;
  if (const Cause* failure = StandingFailure(request)) Doom(request, *failure);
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

void Engine::CountPending(const Request& request, int change) {
  if (request.collective()) {
    pending_collectives_ += change;
    return;
  }
  const Transports::Load load = transports_.LoadOf(request.view.peer);
  if (load.transfers) pending_transfers_ += change;
  if (load.local_transfers) pending_local_transfers_ += change;
}

void Engine::Enlist(Request& request) {
  CountPending(request, 1);
  if (request.callback != nullptr) ++pending_callbacks_;
  request.keep_alive = request.weak_from_this().lock();

  request.previous = std::exchange(last_pending_, &request);
  (request.previous != nullptr ? request.previous->next : first_pending_) = &request;
  pending_count_.store(pending_count_.load(std::memory_order_relaxed) + 1,
                       std::memory_order_relaxed);
}

void Engine::StartClock(Request& request) {
  request.posted = now_;
  deadlines_.Add(request, After(now_, request.timeout_ms));
}

void Engine::Route(Request& request) {
  if (request.doom) return;
  if (request.work) [[unlikely]] {
    RouteOnDevice(request);
  } else if (!request.collective() && request.view.peer == group_.rank) {
    MatchWithSelf(request);
  } else if (!request.collective() && backend_.Has(PLAIT_CAPABILITY_TAGGED)) {
    request.stage = Stage::kWithPlugin;
    transfers_.push_back(&request.view);
  } else {
    request.stage = Stage::kQueued;
    queue_.Push(request);
  }
}

void Engine::MatchWithSelf(Request& request) {
  const bool sends = request.view.kind == PLAIT_SEND;
  const SelfTransfers::key_type wanted(sends ? PLAIT_RECV : PLAIT_SEND, request.view.tag);
  const auto oldest = self_transfers_.lower_bound(wanted);
  if (oldest == self_transfers_.end() || oldest->first != wanted) {
    try {
      request.self_entry =
          self_transfers_.emplace(std::pair(request.view.kind, request.view.tag), &request);
      request.stage = Stage::kWithSelf;
    } catch (...) {
      FailToStart(request);
    }
    return;
  }
  Request& other = *oldest->second;
  self_transfers_.erase(oldest);
  const ConstBytes data = Input((sends ? request : other).view);
  const Bytes room = Output((sends ? other : request).view);
  if (!data.empty() && !room.empty()) {
    std::memmove(room.data(), data.data(), std::min(data.size(), room.size()));
  }
  const plait_outcome outcome{.peer = group_.rank, .bytes = data.size()};
  OnComplete(other, outcome);
  OnComplete(request, outcome);
}

void Engine::PostTransfers() {
  if (transfers_.empty()) return;
  Post(transfers_);
  transfers_.clear();
}

void Engine::Post(std::span<const plait_task* const> tasks) { transports_.Post(tasks); }

bool Engine::Supports(const plait_task& task) { return transports_.Supports(task); }

// Whether a plugin may have such a collective as it is, with no check of the core's before it.
bool Engine::NeedsNoRoutine(plait_kind kind) const {
  const Tuning& tuning = settings_.tuning;
  return (tuning.self_checking || !tuning.check) && !settings_.hosts && !IsCounted(kind);
}

bool Engine::IsPlainNative(const plait_task& task) const {
  return NeedsNoRoutine(task.kind) && !IsEmpty(task) && transports_.Supports(task);
}

bool Engine::StartQueued() {
  if (queue_holders_ != 0 || queue_.empty()) return false;
  do {
    Request& request = queue_.Pop();
    if (request.doom) continue;
    request.stage = Stage::kWithPlugin;
    HoldQueue(request);
    if (!request.collective()) {
      transfers_.push_back(&request.view);
    } else if (!request.work && IsPlainNative(request.view)) {
      const plait_task* task = &request.view;
      Post({&task, 1});
    } else {
      StartRoutine(request);
    }
  } while (!queue_.empty() && queue_.front().joins_previous);
  PostTransfers();
  return true;
}

void Engine::StartRoutine(Request& request) {
  request.stage = Stage::kInRoutine;
  in_routine_ = &request;
  try {
    context_.Start(HostRoutineOf(request));
  } catch (...) {
    return FailToStart(request);
  }
  StepRoutine();
}

bool Engine::StepRoutine() {
  if (in_routine_ == nullptr || in_routine_->doom || in_routine_->fault) return false;
  Request& request = *in_routine_;
  const bool stepped = context_.Step();
  if (stepped && request.work) devices_moved_ = now_;
  if (context_.done()) {
    Release(request);
    OnComplete(request, {});
  } else if (context_.fault()) {
    request.fault = context_.fault()->Copy();
    returned_.Push(request);
  }
  return stepped;
}

void Engine::OnComplete(Task& task, const plait_outcome& outcome) {
  auto& request = static_cast<Request&>(task);
  request.stage = Stage::kReturned;
  if (outcome.status != PLAIT_OK) [[unlikely]] {
    NoteFault(request, outcome, group_.rank);
  } else if (request.view.kind == PLAIT_RECV) {
    request.result.source = outcome.peer;
    request.result.bytes = outcome.bytes;
  }
  returned_.Push(request);
}

void Engine::HoldQueue(Request& request) {
  request.holds_queue = true;
  ++queue_holders_;
}

// Lets the requests behind this one go ahead.
void Engine::Release(Request& request) {
  if (std::exchange(request.holds_queue, false)) --queue_holders_;
  if (in_routine_ != &request) return;
  in_routine_ = nullptr;
  context_.Reset();
}

bool Engine::Collect() {
  const bool any = !returned_.empty();
  while (!returned_.empty()) {
    Request& request = returned_.Pop();
    if (request.fault) [[unlikely]] {
      OnFault(request);
    } else if (request.truncated()) [[unlikely]] {
      FinishTruncated(request);
    } else {
      Finish(request, PLAIT_OK, {});
    }
  }
  return (first_doomed_ != nullptr && Reap()) || any;
}

void Engine::FinishTruncated(Request& request) {
  Finish(request, PLAIT_ERROR_TRUNCATED, TryFormat([&] {
           return Cat("rank ", request.result.source, " sent ", request.result.bytes,
                      " bytes, but there was room for ", request.room(), "; post a larger receive");
         }));
}

Record Engine::RecordOf(const Request& request, plait_status status) const {
  return {request.fingerprint, request.view.tag, status, request.posted,
          std::max(now_, request.posted)};
}

void Engine::Conclude(Request& request, plait_status status) {
  if (request.view.kind == PLAIT_SEND) membership_->CountSends(-1);
  if (request.collective() && status == PLAIT_OK) {
    const auto sequence = static_cast<int64_t>(request.call().sequence);
    membership_->Finished(sequence);
    transports_.PublishFinished(sequence);
  }
  recorder_.Add(RecordOf(request, status));
  request.result.status = status;
}

void Engine::Finish(Request& request, plait_status status, std::string_view message) {
  Release(request);
  request.work.reset();
  if (request.doom) ForgetDoomed(request);
  deadlines_.Remove(request);
  (request.previous != nullptr ? request.previous->next : first_pending_) = request.next;
  (request.next != nullptr ? request.next->previous : last_pending_) = request.previous;
  CountPending(request, -1);
  Conclude(request, status);
  if (status != PLAIT_OK) Explain(request, message);
  if (request.callback != nullptr) {
    awaiting_callback_.Push(request);
  } else {
    Complete(request);
  }
}

void Engine::Explain(Request& request, std::string_view message) {
  if (request.lost_peer >= 0) losses_told_[request.lost_peer] = true;
  request.message =
      TryFormat([&] { return Cat(ErrorPrefix(), Describe(request.call()), " failed: ", message); });
}

void Engine::Complete(Request& request) {
  pending_count_.store(pending_count_.load(std::memory_order_relaxed) - 1,
                       std::memory_order_relaxed);
  const std::shared_ptr<Request> keep_alive = std::move(request.keep_alive);
  request.state.store(PLAIT_COMPLETE, std::memory_order_release);
}

// One thread at a time runs a group's callbacks, and only those that were due when it began. So a
// chain of them neither deepens the stack nor keeps the thread from its own business.
void Engine::RunCallbacks(Lock& lock) {
  callback_thread_ = std::this_thread::get_id();
  for (RequestLine due = std::exchange(awaiting_callback_, {}); !due.empty();) {
    Request& request = due.Pop();
    --pending_callbacks_;
    lock.unlock();
    sleepers_.Wake();
    if (request.result.status != PLAIT_OK) SetError(request.result.status, request.message);
    if (Guard([&] { request.callback(request.callback_context, &request.result); }) != PLAIT_OK) {
      Guard([] { Warn(Cat("a completion callback threw: ", LastError())); });
    }
    lock.lock();
    Complete(request);
  }
  callback_thread_ = {};
}

bool Engine::UnlockAndNotify(Lock& lock, bool changed) {
  if (CallbacksDue()) [[unlikely]] {
    RunCallbacks(lock);
    changed = true;
  }
  lock.unlock();
  if (changed) sleepers_.Wake();
  return changed;
}

bool Engine::Advance(Time now) {
  Lock lock(mutex_);
  if (closed_) return false;
  now_ = std::max(now_, now);
  bool changed = transports_.Progress(load());
  if (summoned_.load(std::memory_order_relaxed) && summoned_.exchange(false)) AnswerSummons();
  if (devices_busy()) changed |= AdvanceDevices(now_);
  if (in_routine_ != nullptr) changed |= StepRoutine();
  changed |= Collect();
  if (now_ >= deadlines_.next()) [[unlikely]] {
    ExpireDeadlines();
    changed |= Collect();
  }
  if (news_.load(std::memory_order_relaxed) || now_ >= review_at_) [[unlikely]] {
    Review(first_pending_, changed);
    changed |= Collect();
  }
  if (!queue_.empty() && StartQueued()) {
    Collect();
    changed = true;
  }
  return UnlockAndNotify(lock, changed);
}

std::optional<Engine::Nap> Engine::PrepareNap() {
  Lock lock(mutex_);
  if (closed_) return Nap{kNever};
  if (news_ || summoned_ || CallbacksDue() || (queue_holders_ == 0 && !queue_.empty()) ||
      (in_routine_ != nullptr && !in_routine_->doom && context_.can_step())) {
    return std::nullopt;
  }
  Nap nap{};
  const Transports::Armed armed = transports_.Arm(load(), nap.descriptors);
  if (armed == Transports::Armed::kHasWork) {
    // Arming may have used up the wake-up of another sleeper, who now depends on this thread.
    lock.unlock();
    Advance(Clock::now());
    return std::nullopt;
  }
  // An abort owes nobody a readable descriptor.
  const bool polls = armed == Transports::Armed::kMustPoll || first_doomed_ != nullptr;
  const Time now = Clock::now();
  Clock::duration pause = polls ? kPollPause : kLongestNap;
  if (lane_.busy() || relay_.must_poll() || context_.must_poll()) {
    pause = std::clamp<Clock::duration>((now - devices_moved_) / kDeviceLateness,
                                        kShortestDevicePause, kPollPause);
  }
  nap.until = std::min({review_at_, deadlines_.next(), now + pause});
  return nap;
}

Engine::Nap Engine::Tend(const Doorbell& bell) {
  const Time now = Clock::now();
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || now - now_ < kIdleAfter) return {now + kIdleAfter};
  Nap nap{kNever};
  if (closed_) return nap;
  sleepers_.Add(bell);
  // Whoever attends to those does this too.
  if (pending_count_ != 0) return nap;
  const Transports::Armed armed =
      transports_.Progress({}) ? Transports::Armed::kHasWork : transports_.Arm({}, nap.descriptors);
  if (armed == Transports::Armed::kHasWork) nap.until = now;
  if (armed == Transports::Armed::kMustPoll) nap.until = now + kLongestNap;
  return nap;
}

}  // namespace plait::core
