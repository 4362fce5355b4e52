// The autograd contexts that a worker knows.
//
// When one ends, its creator sends a snapshot of those that are still live to each worker that it
// called, and those pass it on likewise. A worker keeps each creator's latest, so a late message
// cannot revive a context. A context that outlived a worker may have lost a link, so its snapshot
// goes to all.
#pragma once

#include <atomic>
#include <map>
#include <set>
#include <utility>

#include "plait/autograd.hpp"
#include "plait/mutex.hpp"
#include "rpc/wire.h"

namespace plait::rpc::detail {

class Pass;

// In place of a message's number, for the arguments of a call that no gradient passes through. As
// in PyTorch, they still arrive as tensors with a history, which the callee may change in place.
constexpr uint64_t kConstantMessage = 0;

struct ContextState {
  explicit ContextState(uint64_t name) : id(name) {}

  const uint64_t id;
  std::atomic<bool> has_ended = false;

  Mutex mutex;
  uint64_t next_number PLAIT_GUARDED_BY(mutex) = 0;
  std::map<uint64_t, std::vector<Variable>> sent PLAIT_GUARDED_BY(mutex);  // By message and index.
  // A failed pass stays, to give its cause to requests that come late.
  std::map<uint64_t, std::shared_ptr<Pass>> passes PLAIT_GUARDED_BY(mutex);

  // The poller never takes this lock, so the engine may compute under it.
  Mutex gradients_mutex;
  Gradients gradients PLAIT_GUARDED_BY(gradients_mutex);
};

inline thread_local uint64_t current_context = 0;

// Sets this thread's context.
class ContextScope {
 public:
  explicit ContextScope(uint64_t id) : before_(std::exchange(current_context, id)) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() { current_context = before_; }

 private:
  uint64_t before_;
};

class Contexts {
 public:
  explicit Contexts(Worker& worker) : worker_(worker) {}

  uint64_t Create();
  void Release(uint64_t id);
  // For a context that is not known here, TryFind returns null and Find throws.
  std::shared_ptr<ContextState> TryFind(uint64_t id) const;
  std::shared_ptr<ContextState> Find(uint64_t id) const;

  // These link the frame's tensors to the graph, or clear its context if that has ended.
  void OnSend(int32_t receiver, Frame& frame);
  void OnReceive(int32_t sender, Frame& frame);

  void OnRelease(const std::vector<uint64_t>& numbers);
  void OnPeerLost(int32_t peer);
  // After a loss, also of a worker that this one never knew.
  void OnChange();
  void Clear();
  uint64_t count() const;

 private:
  struct Entry {
    std::shared_ptr<ContextState> state;
    std::set<int32_t> receivers;  // Of this worker's messages in the context.
  };
  struct Snapshot {
    bool Ends(uint64_t id) const { return id < next && !live.contains(id); }

    uint64_t version = 0;
    uint64_t next = 0;
    std::set<uint64_t> live;
  };

  // Releases what the creator's snapshot ends, and passes it on.
  void Apply(int32_t creator, bool to_all);

  Worker& worker_;
  mutable Mutex mutex_;
  std::map<uint64_t, Entry> live_ PLAIT_GUARDED_BY(mutex_);
  std::map<int32_t, Snapshot> snapshots_ PLAIT_GUARDED_BY(mutex_);  // By creator.
  uint64_t created_ PLAIT_GUARDED_BY(mutex_) = 0;
  uint64_t created_at_change_ PLAIT_GUARDED_BY(mutex_) = 0;
};

}  // namespace plait::rpc::detail
