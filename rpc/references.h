// Distributed reference counting, for Ref (PyTorch's RRef). Messages may come in any order.
//
// - The owner counts a hold for each handle elsewhere. A handle sends its drop only once its hold
//   has been confirmed.
// - A sender pins what it sends, until the receiver has had its own holds confirmed.
// - A lost worker may have passed a reference on. So its holds, and the pins for it, last until
//   every member has said that it has no hold left unconfirmed from before that loss.
#pragma once

#include <map>
#include <set>

#include "plait/mutex.hpp"
#include "rpc/calls.h"
#include "rpc/directory.h"

namespace plait::rpc::detail {

// A value at its owner. Others may ask for it before the call that makes it has arrived.
struct OwnedValue {
  ~OwnedValue();

  const std::weak_ptr<Worker> worker;
  const uint64_t id;
  bool has_started = false;  // References' mutex guards this and `when_ready`.
  std::vector<std::function<void()>> when_ready{};
  std::atomic<bool> is_ready = false;
  std::shared_ptr<const Value> value{};
  std::optional<Failure> failure{};
};

// One worker's reference to a value.
struct Handle {
  ~Handle();

  const std::weak_ptr<Worker> worker;
  const RefId name;
  const std::shared_ptr<OwnedValue> owned;    // On the owner.
  const std::shared_ptr<const Member> owner;  // As Directory::Find gave it.
  std::shared_ptr<Call> creation{};
  std::atomic<bool> is_counted = false;  // By the owner.
  std::atomic<bool> has_pending_hold = false;
};

class References {
 public:
  using Handles = std::vector<std::shared_ptr<Handle>>;

  explicit References(Worker& worker) : worker_(worker) {}

  std::shared_ptr<Handle> Make(int32_t owner);
  // The call that makes the value has arrived. That call also counts as `creator`'s hold.
  std::shared_ptr<OwnedValue> Start(uint64_t id, int32_t creator);
  std::shared_ptr<OwnedValue> Find(uint64_t id);
  void Resolve(OwnedValue& owned, std::shared_ptr<const Value> value,
               std::optional<Failure> failure);
  void WhenReady(OwnedValue& owned, std::function<void()> act);

  // Returns the frame's pin.
  uint64_t Pin(int32_t receiver, Handles handles);
  Handles Receive(int32_t sender, const Frame& frame);

  void OnHold(int32_t holder, uint64_t id);
  void OnDrop(int32_t holder, uint64_t id);
  void OnUnpin(int32_t receiver, uint64_t pin);
  void OnFlushed(int32_t sender, uint64_t change);
  void OnPeerLost(int32_t peer);
  // The members are now these, in order. In a job of fixed size each worker sees the losses in an
  // order of its own, and a change is named by the lost worker. Otherwise it is named by its epoch,
  // and includes all earlier ones.
  void OnChange(uint64_t change, std::vector<int32_t> members);
  void Clear();

  bool is_known(uint64_t id) const;
  uint64_t values() const;
  uint64_t references() const { return references_; }

 private:
  friend OwnedValue;
  friend Handle;
  struct Period;
  using Key = std::pair<int32_t, uint64_t>;

  std::shared_ptr<Handle> MakeHandle(RefId name);
  // Fails the values whose calls have not arrived from `creator`, or with none, all unready values.
  void FailPendingValues(std::optional<int32_t> creator, const Failure& failure);
  void ReleaseLostIfFlushed();

  Worker& worker_;
  std::atomic<uint64_t> next_id_ = 0;
  std::atomic<uint64_t> references_ = 0;

  // No handle, and no object of the program's, is destroyed under this lock.
  mutable Mutex mutex_;
  std::map<uint64_t, std::weak_ptr<OwnedValue>> owned_ PLAIT_GUARDED_BY(mutex_);
  std::multimap<Key, std::shared_ptr<OwnedValue>> holds_ PLAIT_GUARDED_BY(mutex_);
  std::map<Key, Handles> pins_ PLAIT_GUARDED_BY(mutex_);
  std::vector<int32_t> members_ PLAIT_GUARDED_BY(mutex_);  // As of the last change.
  std::set<uint64_t> changes_ PLAIT_GUARDED_BY(mutex_);
  std::set<std::pair<uint64_t, int32_t>> flushed_ PLAIT_GUARDED_BY(mutex_);  // What, and by whom.
  std::shared_ptr<Period> period_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::rpc::detail
