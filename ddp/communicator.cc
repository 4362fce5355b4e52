#include "ddp/communicator.h"

#include <utility>

namespace plait::ddp {
namespace {

constexpr uint64_t kWhileWaitingMs = 50;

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

Communicator::Communicator(const Group& group, const Memory& memory,
                           std::function<void()> while_waiting, Observer observer)
    : memory_(memory), while_waiting_(std::move(while_waiting)), observer_(std::move(observer)) {
  Attach(group);
}

void Communicator::Attach(const Group& group) {
  if (!group) throw Error(PLAIT_ERROR_INVALID, "the reducer was given a null group");
  WaitAndDropPending();
  group_ = &group;
  rank_ = group.rank();
  size_ = group.size();
  takes_host_memory_ = (group.capabilities() & PLAIT_CAPABILITY_ON_DEVICE) == 0;
  failed_ = false;
}

void Communicator::Observe(Op& op) {
  std::function<void()> on_end = observer_(op);
  if (!on_end) return;
  observed_.push_back({std::move(on_end), op.callback, op.callback_context});
  op.callback_context = &observed_.back();
  op.callback = [](void* context, const plait_result* result) {
    const auto& observed = *static_cast<const Observed*>(context);
    observed.on_end();
    if (observed.callback != nullptr) observed.callback(observed.context, result);
  };
}

void Communicator::Post(Op op, void* stream) {
  if (observer_) Observe(op);
  PostOnStream(op, stream);
}

void Communicator::PostOnStream(Op op, void* stream) {
  if (memory_.provider() != nullptr) {
    memory_.WaitStream(memory_.own_stream(), stream);
    op.On(memory_.provider(), memory_.device(), memory_.own_stream());
  }
  pending_.push_back(group_->Post(op));
}

void Communicator::PostOnHost(Op op, std::span<std::byte> whole) {
  if (takes_host_memory_ || memory_.provider() == nullptr) {
    pending_.push_back(group_->Post(op));
    return;
  }
  void* const stream = memory_.own_stream();
  std::byte* const staged = staging_.Reserve(memory_, whole.size());
  memory_.Copy(staged, whole.data(), whole.size(), stream);
  op.input = staged + (static_cast<const std::byte*>(op.input) - whole.data());
  op.output = staged;
  PostOnStream(op, stream);
  Await(pending_.back());
  memory_.Copy(whole.data(), staged, whole.size(), stream);
  memory_.Synchronize(stream);
}

void Communicator::Await(const Request& request) {
  try {
    const uint64_t timeout_ms = while_waiting_ ? kWhileWaitingMs : PLAIT_NO_TIMEOUT;
    plait_status status = PLAIT_OK;
    while ((status = plait_request_wait_for(request.get(), timeout_ms, nullptr)) == PLAIT_PENDING) {
      while_waiting_();
    }
    failed_ |= FailsTheGroup(status);
    Check(status);
  } catch (...) {
    Abort(CurrentExceptionMessage());
    throw;
  }
}

void Communicator::AwaitAll() {
  for (const Request& request : pending_) Await(request);
  pending_.clear();
  observed_.clear();
}

void Communicator::Abort(const std::string& reason) noexcept {
  // Aborting a failed group would hide the cause from the others, and end their sends and receives.
  if (!std::exchange(failed_, true)) plait_group_abort(group_->get(), reason.c_str());
  WaitAndDropPending();
}

void Communicator::WaitAndDropPending() noexcept {
  for (const Request& request : pending_) plait_request_wait(request.get(), nullptr);
  pending_.clear();
  observed_.clear();
}

}  // namespace plait::ddp
