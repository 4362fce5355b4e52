// Who holds which value. No step depends on the order of messages.
//
// - The owner counts a hold for each handle elsewhere. A handle sends its drop only once its hold
//   has been confirmed.
// - A sender pins what it sends, until the receiver has had its own holds confirmed.
// - A lost worker may have passed a reference on. So its holds, and the pins for it, last until
//   every live worker has said that it has no hold left unconfirmed from before that loss.
#pragma once

#include <map>
#include <set>

#include "rpc/calls.h"

namespace plait::rpc::detail {

// A value at its owner. Others may ask for it before the call that makes it has arrived.
struct Owned {
  Owned(std::weak_ptr<Worker> owner, uint64_t name) : worker(std::move(owner)), id(name) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned();

  const std::weak_ptr<Worker> worker;
  const uint64_t id;
  bool has_started = false;
  std::vector<std::function<void()>> when_ready;
  std::atomic<bool> is_ready = false;
  std::shared_ptr<const Value> value;
  std::optional<Failure> failure;
};

struct Handle {
  Handle(std::weak_ptr<Worker> holder, RefName ref, std::shared_ptr<Owned> local);
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  const std::weak_ptr<Worker> worker;
  const RefName name;
  const std::shared_ptr<Owned> owned;  // On the owner.
  std::shared_ptr<Call> creation;
  std::atomic<bool> is_counted = false;  // By the owner.
  std::atomic<bool> has_pending_hold = false;
};

class References {
 public:
  using Handles = std::vector<std::shared_ptr<Handle>>;

  explicit References(Worker& worker) : worker_(worker) {}

  std::shared_ptr<Handle> Make(int32_t owner);
  // For the call that makes it, which `creator` holds it through.
  std::shared_ptr<Owned> Start(uint64_t id, int32_t creator);
  std::shared_ptr<Owned> Find(uint64_t id);
  void Resolve(Owned& owned, std::shared_ptr<const Value> value, std::optional<Failure> failure);
  void WhenReady(Owned& owned, std::function<void()> act);

  // Returns the frame's pin.
  uint64_t Pin(int32_t receiver, Handles handles);
  Handles Receive(int32_t sender, const Frame& frame);

  void OnHold(int32_t holder, uint64_t id);
  void OnDrop(int32_t holder, uint64_t id);
  void OnUnpin(int32_t receiver, uint64_t pin);
  void OnFlushed(int32_t sender, int32_t lost);
  void Lose(int32_t peer);
  void Clear();

  bool is_known(uint64_t id) const;
  uint64_t values() const;
  uint64_t references() const { return references_; }

 private:
  friend Owned;
  friend Handle;
  struct Epoch;
  using Key = std::pair<int32_t, uint64_t>;

  std::shared_ptr<Handle> MakeHandle(RefName name);
  // The values whose calls `creator` has not started here or, with no creator, all that are unmade.
  void FailUnmade(std::optional<int32_t> creator, const Failure& failure);
  void ReleaseLostIfFlushed();

  Worker& worker_;
  std::atomic<uint64_t> next_id_ = 0;
  std::atomic<uint64_t> references_ = 0;

  // Nothing of the program's, and no handle, is destroyed under it.
  mutable std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<Owned>> owned_;
  std::multimap<Key, std::shared_ptr<Owned>> holds_;
  std::map<Key, Handles> pins_;
  std::set<int32_t> lost_;
  std::set<std::pair<int32_t, int32_t>> flushed_;  // By whom, and for whom.
  std::shared_ptr<Epoch> epoch_;
};

}  // namespace plait::rpc::detail
