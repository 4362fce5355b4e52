#include "rpc/references.h"

#include <algorithm>
#include <utility>

#include "rpc/worker.h"

namespace plait::rpc::detail {

// The time between two changes. An unconfirmed hold keeps its period alive, and a period the next.
// So a period is destroyed, and sends kFlushed, once all holds up to its end are confirmed.
struct References::Period {
  std::shared_ptr<Period> next;
  std::shared_ptr<void> announcement;
};

OwnedValue::~OwnedValue() {
  const std::shared_ptr<Worker> alive = worker.lock();
  if (!alive) return;
  if (value) alive->DestroyOffPoller(std::make_shared<decltype(value)>(std::move(value)));
  const MutexLock lock(alive->references.mutex_);
  auto& all = alive->references.owned_;
  if (const auto own = all.find(id); own != all.end() && own->second.expired()) all.erase(own);
}

Handle::~Handle() {
  const std::shared_ptr<Worker> alive = worker.lock();
  if (!alive || owned) return;
  if (is_counted) alive->SendOneWay(name.owner, {Kind::kDrop, {name.id}});
  --alive->references.references_;
}

std::shared_ptr<Handle> References::MakeHandle(RefId name) {
  const bool is_owner = name.owner == worker_.self;
  if (!is_owner) ++references_;
  return std::make_shared<Handle>(worker_.weak_from_this(), name,
                                  is_owner ? Find(name.id) : nullptr,
                                  worker_.directory.Find(name.owner));
}

std::shared_ptr<Handle> References::Make(int32_t owner) {
  return MakeHandle({owner, MakeId(worker_.self, ++next_id_)});
}

std::shared_ptr<OwnedValue> References::Find(uint64_t id) {
  const MutexLock lock(mutex_);
  std::shared_ptr<OwnedValue> owned = owned_[id].lock();
  if (owned) return owned;
  owned_[id] = owned = std::make_shared<OwnedValue>(worker_.weak_from_this(), id);
  if (worker_.is_lost(CreatorOf(id))) {
    owned->failure = {PLAIT_ERROR_PEER_LOST, "",
                      worker_.NameOf(CreatorOf(id)) + " was lost before its call arrived"};
    owned->is_ready = true;
  }
  return owned;
}

std::shared_ptr<OwnedValue> References::Start(uint64_t id, int32_t creator) {
  std::shared_ptr<OwnedValue> owned = Find(id);
  const MutexLock lock(mutex_);
  owned->has_started = true;
  if (creator != worker_.self) holds_.emplace(Key(creator, id), owned);
  return owned;
}

void References::Resolve(OwnedValue& owned, std::shared_ptr<const Value> value,
                         std::optional<Failure> failure) {
  MutexLock lock(mutex_);
  if (owned.is_ready) return;
  owned.value = std::move(value);
  owned.failure = std::move(failure);
  owned.is_ready = true;
  const auto when_ready = std::exchange(owned.when_ready, {});
  lock.unlock();
  for (const auto& act : when_ready) act();
  worker_.scheduler.Wake();
}

void References::WhenReady(OwnedValue& owned, std::function<void()> act) {
  MutexLock lock(mutex_);
  if (!owned.is_ready) return owned.when_ready.push_back(std::move(act));
  lock.unlock();
  act();
}

uint64_t References::Pin(int32_t receiver, Handles handles) {
  const uint64_t pin = ++next_id_;
  MutexLock lock(mutex_);
  if (!worker_.is_lost(receiver)) pins_.emplace(Key(receiver, pin), std::move(handles));
  lock.unlock();
  return pin;
}

References::Handles References::Receive(int32_t sender, const Frame& frame) {
  if (frame.refs.empty()) return {};
  const std::shared_ptr<void> unpin =
      worker_.OnLastRelease([sender, pin = frame.pin](Worker& worker) {
        worker.SendOneWay(sender, {Kind::kUnpin, {pin}});
      });
  MutexLock lock(mutex_);
  if (!period_) period_ = std::make_shared<Period>();
  const std::shared_ptr<Period> period = period_;
  lock.unlock();
  Handles handles;
  for (const RefId& name : frame.refs) {
    const std::shared_ptr<Handle>& handle = handles.emplace_back(MakeHandle(name));
    if (handle->owned) continue;
    const auto call =
        worker_.NewCall(name.owner, "holding a reference", std::chrono::milliseconds(0));
    handle->has_pending_hold = true;
    call->when_settled = [handle, unpin, period](Call& settled) {
      handle->is_counted = !settled.error;
      handle->has_pending_hold = false;
    };
    worker_.SendRequest(call, {Kind::kHold, {name.id}});
  }
  return handles;
}

void References::OnHold(int32_t holder, uint64_t id) {
  std::shared_ptr<OwnedValue> owned = Find(id);
  const MutexLock lock(mutex_);
  holds_.emplace(Key(holder, id), std::move(owned));
}

void References::OnDrop(int32_t holder, uint64_t id) {
  MutexLock lock(mutex_);
  const auto hold = holds_.extract({holder, id});
  lock.unlock();
}

void References::OnUnpin(int32_t receiver, uint64_t pin) {
  MutexLock lock(mutex_);
  const auto pinned = pins_.extract({receiver, pin});
  lock.unlock();
}

void References::FailPendingValues(std::optional<int32_t> creator, const Failure& failure) {
  std::vector<std::shared_ptr<OwnedValue>> all;
  std::vector<OwnedValue*> failing;
  MutexLock lock(mutex_);
  for (const auto& [id, weak] : owned_) {
    const std::shared_ptr<OwnedValue>& owned = all.emplace_back(weak.lock());
    if (owned && (!creator || (CreatorOf(id) == *creator && !owned->has_started))) {
      failing.push_back(owned.get());
    }
  }
  lock.unlock();
  for (OwnedValue* owned : failing) Resolve(*owned, nullptr, failure);
}

void References::OnPeerLost(int32_t peer) {
  FailPendingValues(peer, {PLAIT_ERROR_PEER_LOST, "",
                           worker_.NameOf(peer) + " was lost before its call arrived"});
}

void References::OnChange(uint64_t change, std::vector<int32_t> members) {
  MutexLock lock(mutex_);
  if (!worker_.directory.is_fixed) {
    changes_.clear();
    flushed_.erase(flushed_.begin(), flushed_.lower_bound({change, 0}));
  }
  changes_.insert(change);
  members_ = std::move(members);
  std::shared_ptr<Period> ended = period_ ? period_ : std::make_shared<Period>();
  period_ = ended->next = std::make_shared<Period>();
  ended->announcement = worker_.OnLastRelease([change](Worker& worker) {
    worker.SendToAll({Kind::kFlushed, {change}});
    worker.references.OnFlushed(worker.self, change);
  });
  lock.unlock();
  ended.reset();
  ReleaseLostIfFlushed();
}

void References::OnFlushed(int32_t sender, uint64_t change) {
  MutexLock lock(mutex_);
  flushed_.emplace(change, sender);
  lock.unlock();
  ReleaseLostIfFlushed();
}

void References::ReleaseLostIfFlushed() {
  decltype(holds_) holds;
  decltype(pins_) pins;
  const MutexLock lock(mutex_);
  if (changes_.empty()) return;
  for (const uint64_t change : changes_) {
    for (const int32_t member : members_) {
      if (!flushed_.contains({change, member})) return;
    }
  }
  const auto move_lost = [this](auto& from, auto& to) {
    mutex_.AssertHeld();
    for (auto each = from.begin(); each != from.end();) {
      const int32_t holder = each->first.first;
      const auto end = from.lower_bound({holder + 1, 0});
      // A worker that is not lost has joined since the change.
      const bool is_gone = !std::ranges::binary_search(members_, holder) && worker_.is_lost(holder);
      while (is_gone && each != end) to.insert(from.extract(each++));
      each = end;
    }
  };
  move_lost(holds_, holds);
  move_lost(pins_, pins);
}

void References::Clear() {
  FailPendingValues(std::nullopt, {PLAIT_ERROR_ABORTED, "", "the agent has stopped"});
  MutexLock lock(mutex_);
  const std::pair released(std::exchange(holds_, {}), std::exchange(pins_, {}));
  lock.unlock();
}

bool References::is_known(uint64_t id) const {
  const MutexLock lock(mutex_);
  return owned_.contains(id);
}

uint64_t References::values() const {
  const MutexLock lock(mutex_);
  return owned_.size();
}

}  // namespace plait::rpc::detail
