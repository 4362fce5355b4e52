#include "rpc/calls.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "rpc/worker.h"

namespace plait::rpc::detail {
namespace {

constexpr uint64_t kWindowBytes = uint64_t{1} << 30;
constexpr uint64_t kSmallBytes = 64 << 10;  // Smaller calls ignore kWindowBytes.

}  // namespace

Failure Failure::Current() {
  try {
    throw;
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
  const bool is_error = status != PLAIT_OK && status != PLAIT_PENDING &&
                        plait_name_format(PLAIT_STATUSES, status) != nullptr;
  return {is_error ? status : PLAIT_ERROR_SYSTEM, frame.name, frame.bytes};
}

Frame Failure::ToFrame(Kind frame_kind) const {
  constexpr size_t kLongestText = 1 << 20;
  return {.kind = frame_kind,
          .numbers = {static_cast<uint64_t>(status)},
          .name = kind.substr(0, kLongestText),
          .bytes = text.substr(0, kLongestText)};
}

Failure Calls::FailureOf(const Call& call, plait_status status, const std::string& why) const {
  return {status, "", call.title + " on " + worker_.NameOf(call.peer) + " failed: " + why};
}

Failure Calls::LossOf(const Call& call) const {
  const Error why = worker_.directory.LossOf(call.peer);
  return FailureOf(call, why.status(), why.what());
}

bool Calls::HasRoom(const Call& call) const {
  const auto window = windows_.find({call.peer, call.depth});
  return !call.is_limited || window == windows_.end() ||
         (window->second.calls < worker_.options.max_pending &&
          (call.bytes <= kSmallBytes || window->second.bytes < kWindowBytes));
}

bool Calls::Admit(const std::shared_ptr<Call>& call) {
  const auto reject = [&](const Failure& why) {
    Finish(*call, {}, why, true);
    return false;
  };
  ++outstanding_;
  MutexLock lock(mutex_);
  while (!HasRoom(*call)) {
    lock.unlock();
    const auto has_room = [&] {
      const MutexLock held(mutex_);
      return HasRoom(*call);
    };
    try {
      if (!worker_.scheduler.Await(has_room, call->deadline)) {
        return reject(FailureOf(*call, PLAIT_ERROR_TIMEOUT,
                                "it timed out behind earlier calls, and was not sent"));
      }
    } catch (...) {
      reject(Failure::Current());
      throw;
    }
    lock.lock();
  }
  if (worker_.is_lost(call->peer)) {
    lock.unlock();
    return reject(LossOf(*call));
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
    return reject(Failure::Current());
  }
  if (call->deadline == kNever) return true;
  lock.unlock();
  worker_.scheduler.ExpireAt(call->deadline);
  return true;
}

void Calls::Finish(Call& call, Message reply, const std::optional<Failure>& error, bool settles) {
  MutexLock lock(mutex_);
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
  if (is_first) --outstanding_;
  worker_.scheduler.Wake();
}

void Calls::Settle(int32_t peer, uint64_t id, Message reply, const std::optional<Failure>& error) {
  MutexLock lock(mutex_);
  const auto found = unanswered_.find(id);
  if (found == unanswered_.end() || found->second->peer != peer) return;
  const std::shared_ptr<Call> call = std::move(unanswered_.extract(found).mapped());
  deadlines_.erase({call->deadline, id});
  if (call->is_limited) {
    const auto window = windows_.find({peer, call->depth});
    assert(window != windows_.end() && window->second.bytes >= call->bytes);
    window->second.bytes -= call->bytes;
    if (--window->second.calls == 0) windows_.erase(window);
  }
  lock.unlock();
  Finish(*call, std::move(reply), error, true);
}

void Calls::WhenDone(const std::shared_ptr<Call>& call, Call::Hook hook) {
  MutexLock lock(mutex_);
  if (!call->is_done) return call->when_done.push_back(std::move(hook));
  lock.unlock();
  hook(*call);
}

void Calls::OnPeerLost(std::optional<int32_t> peer) {
  std::vector<std::shared_ptr<Call>> failing;
  MutexLock lock(mutex_);
  for (const auto& [id, call] : unanswered_) {
    if (!peer || call->peer == peer) failing.push_back(call);
  }
  lock.unlock();
  for (const auto& call : failing) Settle(call->peer, call->id, {}, LossOf(*call));
}

void Calls::HoldUntilDone(std::optional<int32_t> peer, const std::shared_ptr<void>& token) {
  const MutexLock lock(mutex_);
  for (const auto& [id, call] : unanswered_) {
    if (call->is_done || call->is_farewell || (peer && call->peer != peer)) continue;
    call->when_done.emplace_back([token](Call& /*done*/) {});
  }
}

bool Calls::MayHaveCaused(uint64_t depth) const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(unanswered_, [depth](const auto& each) {
    const Call& call = *each.second;
    return call.is_limited && !call.is_done && call.depth < depth;
  });
}

Time Calls::Expire(Time now) {
  MutexLock lock(mutex_);
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    std::shared_ptr<Call> call =
        unanswered_.at(deadlines_.extract(deadlines_.begin()).value().second);
    lock.unlock();
    Finish(*call, {},
           FailureOf(*call, PLAIT_ERROR_TIMEOUT,
                     "it timed out after " + std::to_string(call->timeout.count()) + " ms"),
           false);
    call.reset();
    lock.lock();
  }
  return deadlines_.empty() ? kNever : deadlines_.begin()->first;
}

uint64_t Calls::unanswered() const {
  const MutexLock lock(mutex_);
  return unanswered_.size();
}

}  // namespace plait::rpc::detail
