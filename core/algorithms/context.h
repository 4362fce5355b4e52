// Runs one group's core-built collectives, one at a time, over its plugin.
//
// An algorithm posts rounds: sends and receives that progress together. It never assumes that a
// send is buffered, and matching rounds are posted in the same order on every rank, so it also runs
// on a backend that has no tags and works through its batches one by one.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory_resource>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/algorithms/frame_pool.h"
#include "core/algorithms/routine.h"
#include "core/operation/task.h"
#include "core/topology/topology.h"

namespace plait::core {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

// The part of a plugin that algorithms use.
class Carrier {
 public:
  virtual void Post(std::span<const plait_task* const> tasks) = 0;
  virtual bool Supports(const plait_task& task) = 0;

 protected:
  ~Carrier() = default;
};

// Agreed by all ranks when the group is created.
struct Tuning {
  uint64_t small_bytes;
  uint64_t piece_bytes;  // A multiple of every element size.
  bool check;
  bool self_checking;
};

// A failure must be reported even with no memory for its text, which `word` makes.
template <typename Word>
std::string TryFormat(Word word) {
  try {
    return word();
  } catch (const std::bad_alloc&) {
    return "out of memory";  // Short enough to need none.
  }
}

// A task's failure, as the plugin or an algorithm reported it.
struct Fault {
  // `task` is what the outcome is of, and `rank` is this one.
  static Fault From(const plait_task& task, const plait_outcome& outcome, int rank);
  // Of one of the core's receives that did not arrive whole.
  static Fault OfLength(const plait_task& task, const plait_outcome& outcome, int rank);
  // Like those two, it cannot fail.
  Fault Copy() const {
    return {status, peer, TryFormat([&] { return message; })};
  }

  plait_status status;
  int peer;
  std::string message;
};

class Context final : TaskOwner {
 public:
  // Awaiting it waits for the round's tasks. A default one is already over.
  struct Round {
    Context* context = nullptr;
    size_t counter = 0;

    bool await_ready() const { return context == nullptr; }
    void await_suspend(std::coroutine_handle<> routine) const {
      context->suspended_ = routine;
      context->awaited_ = counter;
    }
    static void await_resume() {}
  };

  // Scratch that is taken while it lives ends with it.
  class Scope {
   public:
    explicit Scope(Context& context) : context_(context), scratch_used_(context.scratch_used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { context_.scratch_used_ = scratch_used_; }

   private:
    Context& context_;
    size_t scratch_used_;
  };

  // A scope in which the context is that of some of the ranks, numbered by their place in `ranks`.
  class Among {
   public:
    Among(Context& context, std::span<const int> ranks);
    Among(const Among&) = delete;
    Among& operator=(const Among&) = delete;
    ~Among();

   private:
    Context& context_;
    Scope scope_;
  };

  Context(Carrier& carrier, int rank, int size, const Tuning& tuning,
          std::optional<Topology> hosts = std::nullopt);

  // For algorithms.

  int rank() const { return rank_; }
  int size() const { return size_; }
  int group_size() const { return group_size_; }
  // Null unless the backend has two levels.
  const Topology* hosts() const { return hosts_ ? &*hosts_ : nullptr; }
  // The rank at a distance, of either sign, around the ring.
  int RankAt(int distance) const { return ((rank_ + distance) % size_ + size_) % size_; }
  const Tuning& tuning() const { return tuning_; }
  bool Supports(const plait_task& task) { return !hosts_ && carrier_.Supports(task); }
  std::pmr::memory_resource* pool() { return &pool_; }

  // These add to the next round. An empty transfer is dropped, as it is on the other side.
  void Send(int peer, ConstBytes data);
  void Recv(int peer, Bytes data);
  // At most kMaxRounds may be under way.
  Round Post();
  Round PostNative(const plait_task& task);
  // A collective among this host's ranks, which runs beside the rounds. One at a time.
  Round PostLocal(const plait_task& task);
  // Awaiting it polls `condition`. One at a time.
  Round Until(std::function<bool()> condition);
  // Fails the collective. The routine is not resumed again.
  void Fail(const Fault& fault) { fault_ = fault; }
  // Valid until the collective ends, or the Scope in which it was taken.
  Bytes Scratch(uint64_t bytes);
  template <typename T>
  std::span<T> ScratchOf(uint64_t count) {
    return {reinterpret_cast<T*>(Scratch(count * sizeof(T)).data()), count};
  }

  // For the driver.

  void Start(Routine routine);
  // Resumes the routine a bounded number of times. Returns whether it did.
  bool Step();
  bool can_step() const {
    return suspended_ && !fault_ && (!awaited_ || unfinished_[*awaited_] == 0) &&
           (!condition_ || condition_());
  }
  bool must_poll() const { return condition_ != nullptr; }
  bool done() const { return !fault_ && routine_.handle().done(); }
  const std::optional<Fault>& fault() const { return fault_; }
  // The tasks that the plugin still holds.
  template <typename Visit>
  void ForEachHeld(Visit visit) const {
    for (const Slot& slot : slots_) {
      if (slot.held) visit(slot.view);
    }
  }
  static bool Holds(const plait_task& task) { return static_cast<Slot&>(Task::Of(&task)).held; }
  bool holds_any() const { return free_.size() != slots_.size(); }
  // Forgets the collective, once no task is held.
  void Reset();

 private:
  static constexpr uint64_t kMaxRounds = 8;
  static constexpr size_t kLocalCounter = kMaxRounds;
  static constexpr size_t kIdleCounter = kMaxRounds + 1;
  struct Slot : Task {
    size_t counter;
    bool held;
  };

  int GroupRank(int peer) const { return among_.empty() ? peer : among_[peer]; }
  Slot& Add(const plait_task& task);
  void OnComplete(Task& task, const plait_outcome& outcome) override;
  void OnEnqueued(Task& /*task*/) override {}

  Carrier& carrier_;
  int group_rank_;
  int group_size_;
  int rank_;
  int size_;
  std::span<const int> among_;
  Tuning tuning_;
  std::optional<Topology> hosts_;
  FramePool pool_;
  std::deque<Slot> slots_;
  std::vector<Slot*> free_;
  std::vector<const plait_task*> next_round_;
  std::array<int, kIdleCounter + 1> unfinished_{};
  uint64_t rounds_ = 0;
  std::vector<std::vector<std::byte>> scratch_;
  size_t scratch_used_ = 0;
  Routine routine_;
  std::coroutine_handle<> suspended_;
  std::optional<size_t> awaited_;
  std::optional<Fault> fault_;
  std::function<bool()> condition_;
};

}  // namespace plait::core
