// The autograd contexts that a worker knows.
//
// When one ends, its creator sends a snapshot of those that are still live to each worker that it
// spoke to, and they pass it on likewise. A worker keeps each creator's latest, so a late message
// cannot revive a context. Once any worker is lost, and so perhaps a link, snapshots go to all.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "plait/autograd.hpp"
#include "rpc/wire.h"

namespace plait::rpc::detail {

class Pass;

// In place of a message's number, for the arguments of a call that no gradient passes through. As
// in PyTorch, they still arrive as tensors with a history, which the callee may change in place.
constexpr uint64_t kConstantMessage = 0;

struct ContextState {
  explicit ContextState(uint64_t name) : id(name) {}

  const uint64_t id;
  std::set<int32_t> told;  // Guarded by the table's lock.
  std::atomic<bool> has_ended = false;

  // Guards the next three.
  std::mutex mutex;
  uint64_t next_number = 0;
  std::map<uint64_t, std::vector<Variable>> sent;  // By message, and then by index.
  // One that has failed stays, to give its cause to the requests that come late.
  std::map<uint64_t, std::shared_ptr<Pass>> passes;

  // Guards `gradients`. The driver never takes it, so the engine may compute under it.
  std::mutex gradients_mutex;
  Gradients gradients;
};

// Sets this thread's context.
class ContextScope {
 public:
  explicit ContextScope(uint64_t id) : before_(Exchange(id)) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() { Exchange(before_); }

  static uint64_t current();
  static uint64_t Exchange(uint64_t id);

 private:
  uint64_t before_;
};

class Contexts {
 public:
  explicit Contexts(Worker& worker) : worker_(worker) {}

  uint64_t Create();
  void Release(uint64_t id);
  // Null if it is not known here.
  std::shared_ptr<ContextState> TryFind(uint64_t id) const;
  // Throws if it is not known here.
  std::shared_ptr<ContextState> Find(uint64_t id) const;

  // These take the context out of the frame if it has ended.
  void Depart(int32_t receiver, Frame& frame);
  void Arrive(int32_t sender, Frame& frame);

  void OnRelease(const std::vector<uint64_t>& numbers);
  void Lose(int32_t peer);
  void Clear();
  uint64_t count() const;

 private:
  struct Snapshot {
    bool Ends(uint64_t id) const { return id < next && !live.contains(id); }
    Frame ToFrame() const;

    uint64_t version = 0;
    uint64_t next = 0;
    std::set<uint64_t> live;
  };

  // Releases what the creator's snapshot ends, and passes it on.
  void Apply(std::unique_lock<std::mutex>& lock, int32_t creator, bool tells_all);

  Worker& worker_;
  mutable std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<ContextState>> live_;
  std::map<int32_t, Snapshot> snapshots_;  // By creator.
  uint64_t created_ = 0;
  bool has_lost_any_ = false;
};

}  // namespace plait::rpc::detail
