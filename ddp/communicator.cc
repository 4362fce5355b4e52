#include "ddp/communicator.h"

#include <numeric>
#include <utility>

namespace plait::ddp {
namespace {

constexpr uint64_t kWhileWaitingMs = 50;
// For what has failed one of the two groups to fail the other.
constexpr uint64_t kFailureSpreadMs = 1000;

bool FailsTheGroup(plait_status status) {
  return status == PLAIT_ERROR_MISMATCH || status == PLAIT_ERROR_TIMEOUT ||
         status == PLAIT_ERROR_PEER_LOST || status == PLAIT_ERROR_ABORTED;
}

}  // namespace

std::string CurrentExceptionMessage() {
  try {
    throw;
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return std::string(text.substr(0, text.find('\n')));
  } catch (...) {
    return "an unknown exception";
  }
}

Communicator::Communicator(const Group& group, const Memory& memory, const Options& options)
    : memory_(memory), while_waiting_(options.while_waiting), observer_(options.observer) {
  Attach(group);
}

void Communicator::StopBlocking(BeforeFollowing before_following) {
  std::vector<int32_t> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  control_ = group_->Subgroup(ranks, {.backend = takes_host_memory_ ? "" : "auto"});
  before_following_ = std::move(before_following);
}

void Communicator::Attach(const Group& group) {
  if (!group) throw Error(PLAIT_ERROR_INVALID, "the reducer was given a null group");
  WaitAndDrop(pending_);
  group_ = &group;
  rank_ = group.rank();
  size_ = group.size();
  takes_host_memory_ = (group.capabilities() & PLAIT_CAPABILITY_ON_DEVICE) == 0;
  failed_ = false;
}

std::unique_ptr<Communicator::Observed> Communicator::Observe(Op& op) const {
  std::function<void()> on_end = observer_ ? observer_(op) : nullptr;
  if (!on_end) return nullptr;
  auto made =
      std::make_unique<Observed>(Observed{std::move(on_end), op.callback, op.callback_context});
  op.callback_context = made.get();
  op.callback = [](void* context, const plait_result* result) {
    const auto& observed = *static_cast<const Observed*>(context);
    observed.on_end();
    if (observed.callback != nullptr) observed.callback(observed.context, result);
  };
  return made;
}

void Communicator::Post(Op op, void* stream) {
  std::unique_ptr<Observed> observed = Observe(op);
  PostOnStream(op, stream, std::move(observed));
}

void Communicator::PostOnStream(Op op, void* stream, std::unique_ptr<Observed> observed) {
  if (memory_.provider() != nullptr) {
    memory_.WaitStream(memory_.own_stream(), stream);
    op.On(memory_.provider(), memory_.device(), memory_.own_stream());
  }
  Add(pending_, *group_, op, std::move(observed));
}

void Communicator::Add(PendingList& operations, const Group& group, const Op& op,
                       std::unique_ptr<Observed> observed) {
  if (spare_.empty()) spare_.emplace_back();
  spare_.front() = {group.Post(op), std::move(observed)};
  operations.splice(operations.end(), spare_, spare_.begin());
}

void Communicator::DropFirst(PendingList& operations) noexcept {
  operations.front().token.reset();  // It may refer to the request.
  operations.front() = {};
  spare_.splice(spare_.begin(), operations, operations.begin());
}

// It moves nothing, and so launches nothing, but the ranks' calls are compared.
void Communicator::PostMarker(void* stream) {
  if (blocks()) return;
  try {
    Reap();
  } catch (...) {
    Abort(CurrentExceptionMessage());
    throw;
  }
  PostOnStream(Op(PLAIT_ALLGATHER).Buffers(nullptr, nullptr, 0, PLAIT_UINT64), stream);
}

void Communicator::PostOnHost(Op op, std::span<std::byte> whole) {
  if (control_) return Add(on_control_, *control_, op);
  if (takes_host_memory_ || memory_.provider() == nullptr) {
    return Add(pending_, *group_, op);
  }
  void* const stream = memory_.own_stream();
  std::byte* const staged = staging_.Reserve(memory_, whole.size());
  memory_.Copy(staged, whole.data(), whole.size(), stream);
  op.input = staged + (static_cast<const std::byte*>(op.input) - whole.data());
  op.output = staged;
  PostOnStream(op, stream);
  Await(pending_.back().request);
  memory_.Copy(whole.data(), staged, whole.size(), stream);
  memory_.Synchronize(stream);
}

void Communicator::CheckOutcome(plait_status status) {
  failed_ |= FailsTheGroup(status);
  Check(status);
}

void Communicator::Reap() {
  for (; !followed_.empty(); DropFirst(followed_)) {
    const plait_status status = plait_request_test(followed_.front().request.get(), nullptr);
    if (status == PLAIT_PENDING) return;
    CheckOutcome(status);
  }
  if (pending_.empty()) return;
  const plait_status status = plait_request_test(pending_.front().request.get(), nullptr);
  if (status != PLAIT_PENDING) CheckOutcome(status);
}

void Communicator::Await(const Request& request, plait_state goal) {
  try {
    const auto wait = goal == PLAIT_ENQUEUED ? plait_request_wait_enqueued : plait_request_wait_for;
    const uint64_t timeout_ms = while_waiting_ || !blocks() ? kWhileWaitingMs : PLAIT_NO_TIMEOUT;
    plait_status status = PLAIT_OK;
    while ((status = wait(request.get(), timeout_ms, nullptr)) == PLAIT_PENDING) {
      if (while_waiting_) while_waiting_();
      if (!on_control_.empty()) Reap();
    }
    // The control group may have failed only because the other has, which knows the cause.
    if (status != PLAIT_OK && !on_control_.empty() && !pending_.empty()) {
      plait_request_wait_for(pending_.front().request.get(), kFailureSpreadMs, nullptr);
      Reap();
      status = wait(request.get(), 0, nullptr);
    }
    CheckOutcome(status);
  } catch (...) {
    Abort(CurrentExceptionMessage());
    throw;
  }
}

void Communicator::AwaitAndDrop(PendingList& operations) {
  for (const Pending& each : operations) Await(each.request);
  while (!operations.empty()) DropFirst(operations);
}

void Communicator::Follow(void* stream) {
  AwaitAllOnHost();
  if (blocks()) return;
  for (const Pending& each : pending_) Await(each.request, PLAIT_ENQUEUED);
  try {
    for (Pending& each : pending_) each.token = before_following_(each.request);
  } catch (const Error& error) {
    failed_ |= FailsTheGroup(error.status());
    Abort(error.what());
    throw;
  }
  followed_.splice(followed_.end(), pending_);
  memory_.WaitStream(stream, memory_.own_stream());
}

void Communicator::AwaitAll() {
  for (PendingList* each : {&on_control_, &followed_, &pending_}) AwaitAndDrop(*each);
}

void Communicator::Abort(const std::string& reason) noexcept {
  // Earlier steps must not be spoiled, since the optimizer's work is already behind them.
  WaitAndDrop(followed_);
  // Aborting a failed group would hide the cause from the others, and end their sends and receives.
  // Only the control group may have failed, though, and the other must not be left to time out.
  const bool is_stuck =
      !on_control_.empty() && !pending_.empty() &&
      plait_request_test(pending_.front().request.get(), nullptr) == PLAIT_PENDING;
  if (!std::exchange(failed_, true) || is_stuck) plait_group_abort(group_->get(), reason.c_str());
  if (control_) plait_group_abort(control_->get(), reason.c_str());
  WaitAndDrop(pending_);
  WaitAndDrop(on_control_);
}

void Communicator::WaitAndDrop(PendingList& operations) noexcept {
  for (const Pending& each : operations) plait_request_wait(each.request.get(), nullptr);
  while (!operations.empty()) DropFirst(operations);
}

}  // namespace plait::ddp
