// Blocking calls. Most small ones find the group with nothing pending, and succeed within the first
// few polls. Nobody else can see such a request while the lock is held, so it needs no place among
// the pending ones and no deadline: it goes from kNew to kPosted to kReturned, and back to kNew for
// the next call.
#include <algorithm>
#include <memory>

#include "core/engine/engine.h"
#include "core/progress/wait.h"

namespace plait::core {

plait_status Engine::Run(const plait_op* op, plait_result* result) {
  LightLock lock(mutex_);
  if (!PrepareFastPath(op, result)) [[unlikely]] {
    lock.unlock();
    return SubmitAndWait(op, result);
  }
  Request& request = fast_request_;
  Number(request);
  scheduler_.PostAtOnce(request);
  if (request.state == State::kPosted) PollBriefly(transports_.LoadOf(request.view));
  if (request.state != State::kReturned || request.fault || request.truncated()) [[unlikely]] {
    const Time now = LeaveFastPath(*op);
    lock.unlock();
    return AwaitFastRequest(now, result);
  }

  requests_.Move(request, State::kNew);
  request.posted = now_ = std::max(now_, recent_time_.Read());
  SetStatus(request, PLAIT_OK);
  if (result != nullptr) *result = request.result;
  request.result = Request::kBlankResult;
  lock.unlock();
  sleepers.Wake();
  return PLAIT_OK;
}

bool Engine::PrepareFastPath(const plait_op* op, const plait_result* result) {
  // Host memory needs no field after these, which a program built before ABI 1.4 lacks.
  constexpr uint32_t kHostFields = offsetof(plait_op, hooks);
  const bool usual = op != nullptr &&
                     (op->struct_size == sizeof(*op) || op->struct_size == kHostFields) &&
                     Has(kKinds, op->kind) && scheduler_.MayPostAtOnce(op->kind) &&
                     op->provider == nullptr && op->callback == nullptr && !device_only_ &&
                     (result == nullptr || result->struct_size == sizeof(*result));
  const bool idle = incomplete_.load(std::memory_order_relaxed) == 0 && failures_.healthy() &&
                    phase_.load(std::memory_order_relaxed) == Phase::kOpen &&
                    !new_events_.load(std::memory_order_relaxed);
  if (!usual || !idle || fast_request_taken_.load(std::memory_order_acquire)) [[unlikely]] {
    return false;
  }
  try {
    core::Validate(*op, group_, fast_request_.view, fast_request_.layout);
  } catch (const std::exception&) {
    return false;  // Submit will refuse it.
  }
  return scheduler_.PostsAtOnce(fast_request_.view);
}

// Makes the request an ordinary pending one.
Time Engine::LeaveFastPath(const plait_op& op) {
  fast_request_taken_.store(true, std::memory_order_relaxed);
  fast_request_.timeout_ms = TimeoutOf(op);
  AddPending(fast_request_);
  if (fast_request_.collective()) scheduler_.BlockQueue(fast_request_);
  now_ = Clock::now();
  StartClock(fast_request_);
  Collect();
  return now_;
}

plait_status Engine::AwaitFastRequest(Time now, plait_result* result) {
  sleepers.Wake();
  Await(*this, {fast_request_.visible_state}, now);
  const plait_status status = fast_request_.Report(result);
  std::destroy_at(&fast_request_);
  new (&fast_request_) Request;
  fast_request_taken_.store(false, std::memory_order_release);
  return status;
}

plait_status Engine::SubmitAndWait(const plait_op* op, plait_result* result) {
  Validate({&op, 1}, [&] { CheckResult(result); });
  Request request;
  Request* const pointer = &request;
  Await(*this, {request.visible_state}, Submit({&op, 1}, {&pointer, 1}, /*polls=*/true));
  return request.Report(result);
}

}  // namespace plait::core
