#include "rpc/calls.h"

#include <utility>

namespace plait::rpc::detail {
namespace {

constexpr uint64_t kWindowBytes = uint64_t{1} << 30;
constexpr uint64_t kSmallBytes = 64 << 10;  // These pass whatever large ones are waiting.

}  // namespace

Calls::Calls(Scheduler& scheduler, std::function<std::string(int32_t)> name_of,
             uint32_t max_pending)
    : scheduler_(scheduler), name_of_(std::move(name_of)), max_pending_(max_pending) {}

Failure Failure::Of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const RemoteError& remote) {
    return {remote.status(), remote.kind(), remote.what()};
  } catch (const Error& known) {
    return {known.status(), "", known.what()};
  } catch (const std::bad_alloc&) {
    return {PLAIT_ERROR_LIMIT, "", "out of memory"};
  } catch (const std::exception& other) {
    return {PLAIT_ERROR_SYSTEM, "", other.what()};
  } catch (...) {
    return {PLAIT_ERROR_SYSTEM, "", "an unknown exception"};
  }
}

Failure Failure::In(const Frame& frame) {
  const auto status = static_cast<plait_status>(frame.numbers[0]);
  const bool is_error =
      status > PLAIT_PENDING && plait_name_format(PLAIT_STATUSES, status) != nullptr;
  return {is_error ? status : PLAIT_ERROR_SYSTEM, frame.name, frame.bytes};
}

Frame Failure::ToFrame(Kind frame_kind) const {
  constexpr size_t kLongestText = 1 << 20;
  return {.kind = frame_kind,
          .numbers = {static_cast<uint64_t>(status)},
          .name = kind.substr(0, kLongestText),
          .bytes = text.substr(0, kLongestText)};
}

Failure Calls::Blame(const Call& call, plait_status status, const std::string& why) const {
  return {status, "", call.title + " on " + name_of_(call.peer) + " failed: " + why};
}

bool Calls::HasRoom(const Call& call) const {
  const auto window = windows_.find({call.peer, call.depth});
  return !call.is_limited || window == windows_.end() ||
         (window->second.calls < max_pending_ &&
          (call.bytes <= kSmallBytes || window->second.bytes < kWindowBytes));
}

bool Calls::Admit(const std::shared_ptr<Call>& call) {
  ++undone_;
  std::unique_lock lock(mutex_);
  while (!HasRoom(*call)) {
    lock.unlock();
    bool has_room = false;
    try {
      has_room =
          scheduler_.Await([&] { return std::lock_guard(mutex_), HasRoom(*call); }, call->deadline);
    } catch (...) {
      Finish(*call, {}, Failure::Of(std::current_exception()), true);
      throw;
    }
    if (!has_room) {
      Finish(
          *call, {},
          Blame(*call, PLAIT_ERROR_TIMEOUT, "it timed out behind earlier calls, and was not sent"),
          true);
      return false;
    }
    lock.lock();
  }
  if (const auto lost = lost_.find(call->peer); lost != lost_.end()) {
    const Failure why = Blame(*call, lost->second.status(), lost->second.what());
    lock.unlock();
    Finish(*call, {}, why, true);
    return false;
  }
  call->id = ++next_id_;
  try {
    unanswered_.emplace(call->id, call);
    if (call->deadline != kNever) deadlines_.emplace(call->deadline, call->id);
    if (call->is_limited) {
      Window& window = windows_[{call->peer, call->depth}];
      ++window.calls;
      window.bytes += call->bytes;
    }
  } catch (const std::bad_alloc&) {
    unanswered_.erase(call->id);
    deadlines_.erase({call->deadline, call->id});
    lock.unlock();
    Finish(*call, {}, Failure::Of(std::current_exception()), true);
    return false;
  }
  if (call->deadline == kNever) return true;
  lock.unlock();
  scheduler_.ExpireAt(call->deadline);
  return true;
}

void Calls::Finish(Call& call, Message reply, const std::optional<Failure>& error, bool settles) {
  std::unique_lock lock(mutex_);
  const bool is_first = !call.is_done;
  if (is_first) {
    call.reply = std::move(reply);
    call.error = error;
    call.is_done = true;
  }
  const std::vector<Call::Hook> when_done = std::exchange(call.when_done, {});
  const Call::Hook when_settled = settles ? std::exchange(call.when_settled, nullptr) : nullptr;
  lock.unlock();
  if (when_settled) when_settled(call);
  for (const Call::Hook& hook : when_done) hook(call);
  // Last, or a shutdown could slip in before the continuations are queued.
  if (is_first) --undone_;
  scheduler_.Wake();
}

void Calls::Settle(int32_t peer, uint64_t id, Message reply, const std::optional<Failure>& error) {
  std::unique_lock lock(mutex_);
  const auto found = unanswered_.find(id);
  if (found == unanswered_.end() || found->second->peer != peer) return lock.unlock();
  const std::shared_ptr<Call> call = std::move(unanswered_.extract(found).mapped());
  deadlines_.erase({call->deadline, id});
  if (call->is_limited) {
    const auto window = windows_.find({peer, call->depth});
    window->second.bytes -= call->bytes;
    if (--window->second.calls == 0) windows_.erase(window);
  }
  lock.unlock();
  Finish(*call, std::move(reply), error, true);
}

void Calls::WhenDone(const std::shared_ptr<Call>& call, Call::Hook hook) {
  std::unique_lock lock(mutex_);
  if (!call->is_done) return call->when_done.push_back(std::move(hook));
  lock.unlock();
  hook(*call);
}

void Calls::Lose(int32_t peer, const Error& why) {
  std::vector<std::shared_ptr<Call>> doomed;
  std::unique_lock lock(mutex_);
  lost_.try_emplace(peer, why.status(), why.what());
  for (const auto& [id, call] : unanswered_) {
    if (call->peer == peer) doomed.push_back(call);
  }
  lock.unlock();
  for (const auto& call : doomed) {
    Settle(peer, call->id, {}, Blame(*call, why.status(), why.what()));
  }
}

Time Calls::Expire(Time now) {
  std::unique_lock lock(mutex_);
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    std::shared_ptr<Call> call =
        unanswered_.at(deadlines_.extract(deadlines_.begin()).value().second);
    lock.unlock();
    Finish(*call, {},
           Blame(*call, PLAIT_ERROR_TIMEOUT,
                 "it timed out after " + std::to_string(call->timeout.count()) + " ms"),
           false);
    call.reset();
    lock.lock();
  }
  return deadlines_.empty() ? kNever : deadlines_.begin()->first;
}

uint64_t Calls::unanswered() const {
  const std::lock_guard lock(mutex_);
  return unanswered_.size();
}

}  // namespace plait::rpc::detail
