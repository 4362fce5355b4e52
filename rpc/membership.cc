#include "rpc/membership.h"

#include <pthread.h>

#include <numeric>

namespace plait::rpc::detail {
namespace {

using namespace std::chrono_literals;

constexpr const char* kLeft = "its worker has left the job";
constexpr auto kWaitSlice = 50ms;
// After a failure that no loss explains, such as a lack of descriptors, so that it does not spin.
constexpr auto kRetryPause = 200ms;

// Whether another member's loss, or its shrink, could have caused it.
bool IsFromChange(const Error& error) {
  return error.status() == PLAIT_ERROR_PEER_LOST || error.status() == PLAIT_ERROR_ABORTED ||
         error.status() == PLAIT_ERROR_TIMEOUT;
}

void CheckCapabilities(const Group& group) {
  constexpr uint64_t kNeeded = PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_PEER_ISOLATION;
  if ((group.capabilities() & (kNeeded | PLAIT_CAPABILITY_ON_DEVICE)) == kNeeded) return;
  throw Error(PLAIT_ERROR_UNSUPPORTED,
              "RPC with no fixed size needs a tagged backend for host memory with peer_isolation, "
              "which " +
                  group.backend() + " is not; give it auto");
}

}  // namespace

Membership::Membership(const std::string& name, int32_t id, const GroupConfig& config)
    : entrance_(config),
      patience_(entrance_.timeout() / 3 + 1ms),
      own_(Standing::OfNewcomer(name, id)) {}

std::pair<Change, Route> Membership::Enter(const std::function<void()>& while_waiting) {
  const std::chrono::nanoseconds deadline = Deadline(entrance_.timeout());
  for (bool must_shrink = false;;) {
    try {
      if (std::exchange(must_shrink, false)) {
        control_ = control_.Shrink({.timeout = patience_});
      } else {
        control_ = Group(nullptr);
        entrance_.Leave();
        control_ = entrance_.Enter(deadline, while_waiting, own_.is_founder);
        CheckCapabilities(control_);
      }
      if (std::optional<std::pair<Change, Route>> agreed = Agree()) return *std::move(agreed);
    } catch (const Error& error) {
      if (!control_ || !IsFromChange(error) || Deadline() >= deadline) throw;
      must_shrink = true;
    }
    if (while_waiting) while_waiting();
  }
}

std::optional<std::pair<Change, Route>> Membership::Agree() {
  std::optional<Roster> roster = ExchangeRoster(control_, own_, patience_);
  if (!roster) return std::nullopt;
  // This fails once those who were refused have left. A shrink might keep the reason from them.
  if (std::cmp_not_equal(roster->members.size(), control_.size())) {
    Barrier(patience_.count());
    throw Error(PLAIT_ERROR_MISMATCH, "a worker that was refused has stayed");
  }
  std::vector<int32_t> ranks(control_.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  Route& route = skipped_.emplace_back(control_.Subgroup(ranks, {.timeout = patience_}));
  for (const Member& member : roster->members) route.workers.push_back(member.number);
  // Others may use these numbers from now on.
  own_ = {roster->members[control_.rank()], roster->epoch, roster->next_number};
  Barrier(patience_.count());
  Route agreed = std::move(route);
  skipped_.pop_back();
  return std::pair(Change{*std::move(roster), std::exchange(skipped_, {})}, std::move(agreed));
}

void Membership::Barrier(uint64_t timeout_ms) const {
  Op barrier(PLAIT_BARRIER);
  barrier.timeout_ms = timeout_ms;
  control_.Run(barrier);
}

void Membership::Follow(Listener& listener, const std::function<void()>& while_waiting) {
  thread_ = std::thread([this, &listener] {
    pthread_setname_np(pthread_self(), "plait-members");
    try {
      Run(listener);
    } catch (const std::exception& error) {
      const Error why(PLAIT_ERROR_NOT_MEMBER,
                      std::string("this worker is no longer in the job: ") + error.what());
      MutexLock lock(mutex_);
      expulsion_.emplace(why.status(), why.what());
      lock.unlock();
      listener.OnExpelled(why);
    }
    skipped_.clear();
    SetControl(Group(nullptr));
    entrance_.Leave();
  });
  const std::chrono::nanoseconds deadline = Deadline(entrance_.timeout());
  MutexLock lock(mutex_);
  while (!is_known_to_all_) {
    if (expulsion_) throw Error(expulsion_->status(), expulsion_->what());
    if (is_stopping_) throw Error(PLAIT_ERROR_ABORTED, "this worker failed while it was joining");
    if (Deadline() >= deadline) {
      throw Error(PLAIT_ERROR_TIMEOUT, "joining timed out, since a member did not respond");
    }
    if (changed_.wait_for(lock, kWaitSlice) == std::cv_status::no_timeout) continue;
    lock.unlock();
    if (while_waiting) while_waiting();
    lock.lock();
  }
}

void Membership::Run(Listener& listener) {
  // Enter has taken the steps up to the first switch.
  for (bool has_switched = true; !Pause(0ms);) {
    std::optional<std::pair<Change, Route>> agreed;
    try {
      if (std::exchange(has_switched, false)) {
        Barrier(patience_.count());
        MutexLock lock(mutex_);
        is_known_to_all_ = true;
        changed_.notify_all();
        lock.unlock();
        AwaitAdmission();
      }
      agreed = Agree();
    } catch (const Error& error) {
      if (!IsFromChange(error)) {
        control_.Abort(error.what());
        Pause(kRetryPause);
      }
      Shrink();
    }
    // Outside the handler: a worker that cannot switch must not go on.
    if (agreed) listener.OnChange(std::move(agreed->first), std::move(agreed->second));
    has_switched = agreed.has_value();
  }
}

void Membership::AwaitAdmission() {
  for (;;) {
    // One rank decides, since a newcomer may give up before all have heard of it. A loss ends both
    // waits.
    if (control_.rank() == 0) control_.Waiting(24h);
    Barrier(control_.rank() == 0 ? patience_.count() : PLAIT_NO_TIMEOUT);
    if (Group next = control_.Admit(patience_)) return SetControl(std::move(next));
  }
}

void Membership::Shrink() {
  // Without a majority nobody can come or go, but the calls go on.
  for (std::chrono::milliseconds pause{}; !Pause(pause); pause = kRetryPause) {
    try {
      return SetControl(control_.Shrink({.timeout = patience_}));
    } catch (const Error& error) {
      if (error.status() != PLAIT_ERROR_TIMEOUT) throw;
    }
  }
}

bool Membership::Pause(std::chrono::milliseconds time) {
  MutexLock lock(mutex_);
  return changed_.wait_for(lock, time, [this]() PLAIT_REQUIRES(mutex_) { return is_stopping_; });
}

void Membership::SetControl(Group control) {
  const MutexLock lock(mutex_);
  std::swap(control_, control);
  if (is_stopping_ && control_) plait_group_abort(control_.get(), kLeft);
}

void Membership::RequestStop() {
  const MutexLock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
  if (control_) plait_group_abort(control_.get(), kLeft);
}

void Membership::Stop() {
  RequestStop();
  if (thread_.joinable()) thread_.join();
}

}  // namespace plait::rpc::detail
