// Blocking calls. Most small ones find a group with nothing else to do, and go alone: nobody can
// see the request while the lock is held, so one that succeeds in that time never joins the
// engine's lists. It then owns nothing, and serves the next such call as it is.
#include "core/engine/engine.h"
#include "core/engine/wait.h"

namespace plait::core {

uint32_t Engine::KindsAlone() const {
  uint32_t kinds = 0;
  for (plait_kind kind = PLAIT_BARRIER; Has(kKinds, kind); ++kind) {
    if (IsPointToPoint(kind) ? backend_.Has(PLAIT_CAPABILITY_TAGGED) : NeedsNoRoutine(kind)) {
      kinds |= 1U << kind;
    }
  }
  return device_only_ ? 0 : kinds;
}

bool Engine::PrepareAlone(const plait_op* op, const plait_result* result) {
  const bool usual = op != nullptr && op->struct_size == sizeof(*op) && Has(kKinds, op->kind) &&
                     (kinds_alone_ >> op->kind & 1) != 0 && op->provider == nullptr &&
                     op->callback == nullptr &&
                     (result == nullptr || result->struct_size == sizeof(*result));
  const bool idle = pending_count_.load(std::memory_order_relaxed) == 0 && !troubled_ &&
                    !closing_ && !news_.load(std::memory_order_relaxed);
  if (!usual || !idle || alone_in_use_.load(std::memory_order_acquire)) [[unlikely]] {
    return false;
  }
  try {
    core::Validate(*op, group_, alone_.view, alone_.layout);
  } catch (const std::exception&) {
    return false;  // RunInTurn will refuse it.
  }
  const plait_task& task = alone_.view;
  return alone_.collective() ? !IsEmpty(task) && Supports(task) : task.peer != group_.rank;
}

plait_status Engine::Run(const plait_op* op, plait_result* result) {
  Lock lock(mutex_);
  if (!PrepareAlone(op, result)) [[unlikely]] {
    return RunInTurn(lock, op, result);
  }

  const bool collective = alone_.collective();
  Number(alone_);
  alone_.stage = Request::Stage::kWithPlugin;
  const plait_task* const task = &alone_.view;
  transports_.Post({&task, 1});
  PollBriefly(collective ? Transports::Load{.collective = true} : transports_.LoadOf(task->peer));
  if (returned_.empty() || alone_.fault || alone_.truncated()) [[unlikely]] {
    return JoinLate(lock, *op, result);
  }

  returned_.Pop();
  alone_.posted = now_ = std::max(now_, recent_time_.Read());
  Conclude(alone_, PLAIT_OK);
  if (result != nullptr) *result = alone_.result;
  alone_.result = Request::kBlankResult;
  lock.unlock();
  sleepers_.Wake();
  return PLAIT_OK;
}

plait_status Engine::JoinLate(Lock& lock, const plait_op& op, plait_result* result) {
  alone_in_use_.store(true, std::memory_order_relaxed);
  CopyTimeoutAndCallback(op, alone_);
  Enlist(alone_);
  if (alone_.collective()) HoldQueue(alone_);
  const Time now = now_ = Clock::now();
  StartClock(alone_);
  Collect();
  UnlockAndNotify(lock, true);
  Await(*this, {alone_}, now);

  const plait_status status = Report(alone_, result);
  std::destroy_at(&alone_);
  (new (&alone_) Request)->For(*this);
  alone_in_use_.store(false, std::memory_order_release);
  return status;
}

plait_status Engine::RunInTurn(Lock& lock, const plait_op* op, plait_result* result) {
  try {
    CheckResult(result);
  } catch (...) {
    UseUpNumbers({&op, 1});
    throw;
  }
  Request request;
  Request* const pointer = &request;
  PrepareAll({&op, 1}, {&pointer, 1});
  Await(*this, {request}, Admit(lock, {&pointer, 1}, true));
  return Report(request, result);
}

}  // namespace plait::core
