#include "pytorch/csrc/operation.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include <cassert>

#include "pytorch/csrc/tensors.h"

namespace plait::pytorch {
namespace {

template <typename T>
void Append(T& to, T& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

// The group goes on after a send or receive that only timed out, or had the wrong size.
bool FailsGroup(const Op& op, plait_status status) {
  return !IsP2p(op) || status == PLAIT_ERROR_PEER_LOST || status == PLAIT_ERROR_ABORTED;
}

}  // namespace

// The epilogues' kernels, and a graph's replays, may outlast Plait's requests.
// NOLINTNEXTLINE(bugprone-exception-escape): its tensors must not be freed while they are in use.
Operation::~Operation() {
  if (on_device_ && !on_device_->origin_follows() && (has_epilogue_ || on_device_->captured())) {
    on_device_->Protect(kept_);
  }
}

at::Tensor Operation::Input(const at::Tensor& tensor) {
  if (IsPlain(tensor)) return kept_.emplace_back(tensor);
  return kept_.emplace_back(at::empty(tensor.sizes(), tensor.options()).copy_(tensor.detach()));
}

at::Tensor Operation::Output(const at::Tensor& tensor, bool keeps_values) {
  if (IsPlain(tensor)) return kept_.emplace_back(tensor);
  at::assert_no_internal_overlap(tensor);
  at::Tensor plain = keeps_values ? Input(tensor) : Scratch(tensor.numel(), tensor);
  kept_.push_back(tensor);
  AddEpilogue([tensor, plain] { tensor.copy_(plain.view(tensor.sizes())); });
  return plain;
}

at::Tensor Operation::Scratch(int64_t elements, const at::Tensor& like) {
  return kept_.emplace_back(at::empty({elements}, like.options().layout(at::kStrided)));
}

at::Tensor Operation::FlatInput(const std::vector<at::Tensor>& inputs) {
  int64_t elements = 0;
  for (const at::Tensor& each : inputs) elements += each.numel();
  at::Tensor flat = Scratch(elements, inputs[0]);
  elements = 0;
  for (const at::Tensor& each : inputs) {
    IsPlain(each);  // Throws unless it is dense.
    flat.narrow(0, elements, each.numel()).view(each.sizes()).copy_(each.detach());
    elements += each.numel();
  }
  return flat;
}

at::Tensor Operation::FlatOutput(const std::vector<at::Tensor>& outputs) {
  int64_t elements = 0;
  for (const at::Tensor& each : outputs) {
    if (!IsPlain(each)) at::assert_no_internal_overlap(each);
    elements += kept_.emplace_back(each).numel();
  }
  at::Tensor flat = Scratch(elements, outputs[0]);
  AddEpilogue([outputs, flat] {
    int64_t first = 0;
    for (const at::Tensor& each : outputs) {
      each.copy_(flat.narrow(0, first, each.numel()).view(each.sizes()));
      first += each.numel();
    }
  });
  return flat;
}

const uint64_t* Operation::Counts(std::vector<uint64_t> counts) {
  return counts_.emplace_back(std::move(counts)).data();
}

void Operation::Returns(const std::vector<at::Tensor>& tensors) {
  results_.insert(results_.end(), tensors.begin(), tensors.end());
}

void Operation::SetTimeout(std::chrono::milliseconds timeout) {
  for (Op& op : ops_) op.Timeout(timeout);
}

void Operation::Merge(Operation& other) {
  Append(ops_, other.ops_);
  counts_.splice(counts_.end(), other.counts_);
  Append(kept_, other.kept_);
  Append(epilogues_, other.epilogues_);
  Append(results_, other.results_);
  if (other.defers_timeouts_) DeferTimeouts();
}

std::optional<c10::Device> Operation::device() const {
  if (kept_.empty()) return std::nullopt;
  for (const at::Tensor& each : kept_) {
    TORCH_CHECK_VALUE(each.device() == kept_[0].device(), "one call has tensors on both ",
                      kept_[0].device(), " and ", each.device());
  }
  return kept_[0].device();
}

void Operation::Post(const std::shared_ptr<const Group>& group,
                     std::shared_ptr<ErrorState> error_state,
                     const std::optional<Placement>& placement) {
  assert(!posted_);
  group_ = group;
  error_state_ = std::move(error_state);
  in_order_ = std::ranges::none_of(ops_, IsP2p);
  has_epilogue_ = !epilogues_.empty();
  if (placement) {
    on_device_ = std::make_unique<DeviceCall>(
        *placement, ops_, has_epilogue_ ? [this] { RunEpilogues(); } : std::function<void()>());
    if (on_device_->blocks_stream()) defers_timeouts_ = false;
    if (on_device_->must_be_enqueued_now()) on_device_->watch().BeginCall();
  }
  std::vector<Op> untimed;
  if (defers_timeouts_) untimed = ops_;
  for (Op& op : untimed) {
    if (IsP2p(op)) op.timeout_ms = PLAIT_NO_TIMEOUT;
  }
  try {
    if (!ops_.empty()) requests_ = group->PostBatch(untimed.empty() ? ops_ : untimed);
  } catch (...) {
    if (on_device_ && on_device_->must_be_enqueued_now()) on_device_->watch().EndCall();
    throw;
  }
  if (on_device_) on_device_->watch().SetRequests(requests_);
  posted_ = true;
  if (!defers_timeouts_) return;
  // The program may have taken a future while the call was being coalesced.
  MutexLock lock(mutex_);
  const bool has_future = future_ != nullptr;
  lock.unlock();
  if (has_future) StartTimeouts();
}

// A program may go on to synchronize the device, and never wait for the operation itself.
void Operation::EndPosting() {
  if (!on_device_ || !on_device_->must_be_enqueued_now()) return;
  try {
    while (!AwaitDelivery(kSignalInterval)) CheckSignals();
  } catch (...) {
    EndCall();
    throw;
  }
  EndCall();
  if (const std::exception_ptr failure = error()) std::rethrow_exception(failure);
}

void Operation::EndCall() {
  const std::optional<Error> failure = on_device_->watch().EndCall();
  if (!failure) return;
  const std::shared_ptr<const Group> group = group_.lock();
  const MutexLock lock(mutex_);
  if (!error_) error_ = DistributedError(failure->status(), failure->what(), group.get());
}

void Operation::StartTimeouts() {
  if (!posted_ || !defers_timeouts_ || !defers_timeouts_.exchange(false)) return;
  for (size_t i = 0; i < requests_.size(); ++i) {
    if (IsP2p(ops_[i])) plait_request_set_timeout(requests_[i].get(), ops_[i].timeout_ms);
  }
}

void Operation::DeliverAfter(std::weak_ptr<Operation> earlier) {
  const MutexLock lock(mutex_);
  earlier_ = std::move(earlier);
}

void Operation::Fail(std::exception_ptr error) {
  {
    const MutexLock lock(mutex_);
    error_ = std::move(error);
  }
  posted_ = true;
  AwaitState(PLAIT_COMPLETE, 0ms);
}

// PyTorch cannot tell a receiver how much arrived, so a short message would leave a stale tail.
std::optional<Error> Operation::FailureOf(size_t index, plait_status status,
                                          const plait_result& result) const {
  if (status != PLAIT_OK) return Error(status, plait_error_message());
  const Op& op = ops_[index];
  if (op.kind != PLAIT_RECV || result.state != PLAIT_COMPLETE) return std::nullopt;
  const uint64_t room = op.count * plait_type_size(op.type);
  if (result.bytes == room) return std::nullopt;
  return Error(PLAIT_ERROR_MISMATCH,
               c10::str("rank ", result.source, " sent ", result.bytes,
                        " bytes, but the receiving tensor has ", room, " (", op.count, " ",
                        plait_name_format(PLAIT_TYPES, op.type),
                        "); give both sides the same size and type"));
}

// Also true once any request has failed, since the others may then wait for long.
bool Operation::AwaitState(plait_state goal, std::chrono::milliseconds timeout) {
  const auto wait = goal == PLAIT_ENQUEUED ? plait_request_wait_enqueued : plait_request_wait_for;
  bool reached = true;
  bool failed = false;
  bool complete = true;
  for (size_t i = 0; i < requests_.size(); ++i) {
    plait_result result{sizeof(plait_result)};
    const plait_status status =
        wait(requests_[i].get(), reached && !failed ? timeout.count() : 0, &result);
    reached &= status != PLAIT_PENDING;
    complete &= result.state == PLAIT_COMPLETE;
    if (status == PLAIT_PENDING) continue;
    const std::optional<Error> failure = FailureOf(i, status, result);
    if (failure && FailsGroup(ops_[i], failure->status())) error_state_->OnFailure(*failure);
    const std::shared_ptr<const Group> group = failure ? group_.lock() : nullptr;
    const MutexLock lock(mutex_);
    if (ops_[i].kind == PLAIT_RECV && !source_ &&
        (result.state == PLAIT_COMPLETE || ops_[i].peer >= 0)) {
      source_ = ops_[i].peer >= 0 ? ops_[i].peer : result.source;
    }
    failed |= failure.has_value();
    if (!failure || error_) continue;
    if (reported_done_) on_device_->watch().OnLateFailure(failure->what());
    error_ = DistributedError(failure->status(), error_state_->Describe(*failure), group.get());
  }
  if (reached || failed) Deliver();
  if (complete) is_finished_ = true;
  return reached || failed;
}

void Operation::RunEpilogues() {
  // Below autograd, as Plait's own writes are.
  const at::AutoDispatchBelowADInplaceOrView untracked;
  for (const std::function<void()>& epilogue : epilogues_) epilogue();
}

void Operation::ReportDone() {
  if (!on_device_ || error_ || reported_done_) return;
  const std::optional<Error> failure = on_device_->watch().ReportDone();
  reported_done_ = !failure;
  if (failure) error_ = DistributedError(failure->status(), failure->what(), group_.lock().get());
}

// A program may wait for only its last collective, or a barrier, and then read earlier results.
void Operation::DeliverEarlier() {
  const auto before = [](const Operation& operation) {
    const MutexLock lock(operation.mutex_);
    return operation.delivered_ ? nullptr : operation.earlier_.lock();
  };
  std::vector<std::shared_ptr<Operation>> chain;
  for (auto each = before(*this); each; each = before(*each)) chain.push_back(each);
  for (; !chain.empty(); chain.pop_back()) {
    if (!chain.back()->AwaitDelivery(0ms)) return;
  }
}

void Operation::Deliver() {
  DeliverEarlier();
  MutexLock lock(mutex_);
  if (delivered_.exchange(true)) return;
  try {
    if (!error_) on_device_ ? on_device_->OnEnqueued() : RunEpilogues();
  } catch (...) {
    error_ = std::current_exception();
  }
  if (error_ && on_device_) on_device_->OnFailed();
  const std::vector<std::function<void()>> hooks = std::move(hooks_);
  const std::function<void()> complete_future = future_ ? FutureCompletion() : nullptr;
  lock.unlock();
  for (const std::function<void()>& hook : hooks) hook();
  if (complete_future) complete_future();
}

std::function<void()> Operation::FutureCompletion() {
  ReportDone();
  if (error_) return [future = future_, error = error_] { future->setError(error); };
  const auto stream = on_device_ ? std::optional(on_device_->StreamAfter()) : std::nullopt;
  return [future = future_, stream, results = results_] {
    const c10::OptionalStreamGuard on_stream(stream);
    future->markCompleted(c10::IValue(results));
  };
}

bool Operation::AwaitDelivery(std::chrono::milliseconds timeout) {
  TORCH_CHECK(posted_, "this work starts only when its coalescing ends");
  return is_finished_ || AwaitState(on_device_ ? PLAIT_ENQUEUED : PLAIT_COMPLETE, timeout);
}

bool Operation::AwaitCompletion(std::chrono::milliseconds timeout) {
  return AwaitDelivery(timeout) && (is_finished_ || AwaitState(PLAIT_COMPLETE, timeout));
}

void Operation::AwaitFor(std::optional<std::chrono::milliseconds> timeout) {
  if (timeout) {
    const auto deadline = Deadline(*timeout);
    for (; !AwaitCompletion(std::min(*timeout, kSignalInterval)); CheckSignals()) {
      if (Deadline() < deadline) continue;
      std::rethrow_exception(DistributedError(
          PLAIT_ERROR_TIMEOUT,
          c10::str("the wait gave up after ", timeout->count(), " ms; the operation goes on")));
    }
  } else {
    StartTimeouts();
    // A captured operation is complete once the ranks' calls have been compared.
    const bool completes =
        on_device_ && (on_device_->captured() || on_device_->watch().policy().waits_on_host);
    while (!(completes ? AwaitCompletion(kSignalInterval) : AwaitDelivery(kSignalInterval))) {
      CheckSignals();
    }
  }
}

void Operation::Wait(std::optional<std::chrono::milliseconds> timeout) {
  // The result of one that is finished is known, whatever has become of the group since.
  const bool is_at_risk = posted_ && on_device_ && !is_finished_;
  if (is_at_risk) on_device_->watch().BeginCall();
  try {
    AwaitFor(timeout);
  } catch (...) {
    if (is_at_risk) EndCall();
    throw;
  }
  if (is_at_risk) EndCall();
  MutexLock lock(mutex_);
  ReportDone();
  if (on_device_) error_ ? on_device_->OnFailed() : on_device_->Follow();
  const c10::intrusive_ptr<c10::ivalue::Future> future = future_;
  const std::exception_ptr error = error_;
  lock.unlock();
  // Another thread may still be completing the future.
  if (future) future->wait();
  if (error) std::rethrow_exception(error);
}

// Otherwise a program that runs far ahead of its device would hold the tensors of every call.
void Operation::ReleaseTensorsIfFollowed() {
  MutexLock lock(mutex_);
  if (!on_device_ || !on_device_->origin_follows() || error_) return;
  const std::tuple released(std::move(kept_), std::move(epilogues_), std::move(results_),
                            on_device_->TakeScratch());
  lock.unlock();
}

std::exception_ptr Operation::error() const {
  const MutexLock lock(mutex_);
  return error_;
}

int Operation::source() const {
  const MutexLock lock(mutex_);
  TORCH_CHECK(source_, "only a receive that has completed has a source");
  return *source_;
}

c10::intrusive_ptr<c10::ivalue::Future> Operation::Future() {
  const MutexLock lock(mutex_);
  if (future_) return future_;
  std::vector<c10::Device> devices;
  if (const auto where = device(); where && !where->is_cpu()) devices.push_back(*where);
  future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
  // Safe under the lock, since the new future has no callbacks.
  if (delivered_) FutureCompletion()();
  return future_;
}

void Operation::OnDelivery(std::function<void()> hook) {
  MutexLock lock(mutex_);
  if (!delivered_) return hooks_.push_back(std::move(hook));
  lock.unlock();
  hook();
}

}  // namespace plait::pytorch
