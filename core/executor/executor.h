// Runs one routine at a time, on the host or on a device stream. Not thread-safe.
//
// A routine posts rounds: tasks that progress together. A round is over once its tasks are complete
// or, on a device, enqueued on the stream. A group has one executor for the host, which allocates
// nothing once it is warm. Each operation on device memory has its own.
#pragma once

#include <array>
#include <coroutine>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "core/device/stream.h"
#include "core/executor/fault.h"
#include "core/executor/frame_pool.h"
#include "core/executor/routine.h"
#include "core/operation/blocks.h"
#include "core/operation/task.h"

namespace plait::core {

class Executor final : TaskOwner {
 public:
  // Awaiting it waits for the round. A default one is already over.
  struct Round {
    bool await_ready() const { return executor == nullptr; }
    void await_suspend(std::coroutine_handle<> routine) const {
      executor->suspended_ = routine;
      executor->awaited_ = counter;
    }
    static void await_resume() {}

    Executor* executor = nullptr;
    size_t counter = 0;
  };

  // Host scratch that is taken while this lives may be reused after it.
  class ScratchScope {
   public:
    explicit ScratchScope(Executor& executor) : used_(executor.scratch_used_), before_(used_) {}
    ScratchScope(const ScratchScope&) = delete;
    ScratchScope& operator=(const ScratchScope&) = delete;
    ~ScratchScope() { used_ = before_; }

   private:
    size_t& used_;
    size_t before_;
  };

  explicit Executor(int rank, DeviceStream* stream = nullptr) : rank_(rank), stream_(stream) {}

  // ---- For routines

  DeviceStream* stream() const { return stream_; }  // Null on the host.
  Transport& transport() const { return *transport_; }
  std::pmr::memory_resource* pool() { return &pool_; }
  // Adds a copy of the task to the next round, and returns the copy.
  plait_task& Add(const plait_task& task);
  // Lets a receive that Add returned take a message of any length.
  static void AllowAnyLength(plait_task& receive) {
    static_cast<Slot&>(Task::Of(&receive)).any_length = true;
  }
  // Tasks that are added from now until Post are speculative: their peers may be making another
  // call, so they may never end. They have a tag of their own, and their lengths are not checked.
  // They are posted with the round, but awaited through the result. One such set at a time.
  Round Speculate() {
    speculating_ = true;
    return {this, kSpeculativeCounter};
  }
  // At most kMaxRounds may be in flight.
  Round Post();
  // Posts a collective among `ranks`, this host's, which runs beside the rounds. One at a time.
  // `on_success` may throw, which fails the routine whatever that is waiting for.
  Round PostLocal(const plait_task& task, std::span<const int> ranks,
                  std::function<void()> on_success = nullptr);
  // Awaiting it polls `condition`.
  Round Until(std::function<bool()> condition);
  // Valid until Reset, or the end of the ScratchScope in which it was taken.
  Bytes HostScratch(uint64_t bytes);
  // As DeviceStream's, but an error of the device fails the routine.
  bool StreamReady();
  bool StreamDrained();
  Round UntilDrained() {
    return Until([this] { return StreamDrained(); });
  }
  // Keeps the first fault, and never resumes the routine. One that has ended well stays so.
  void Fail(const Fault& fault);

  // ---- For whoever drives it

  void Start(Transport& transport, Routine routine);
  bool started() const { return transport_ != nullptr; }
  // Resumes the routine a bounded number of times. Returns whether it did.
  bool Step();
  bool can_step() const {
    // A condition may itself find a fault.
    return suspended_ && unfinished_[awaited_] == 0 && !fault_ &&
           (!condition_ || (condition_() && !fault_));
  }
  bool must_poll() const { return condition_ != nullptr; }
  // Whether the routine has ended well. What it put on a stream may still be running.
  bool done() const { return !fault_ && routine_.handle() && routine_.handle().done(); }
  std::optional<Fault>& fault() { return fault_; }
  uint64_t rounds_posted() const { return rounds_; }
  uint64_t host_scratch_bytes() const;
  bool holds_tasks() const { return held_ != 0; }
  // Visits the tasks that the transport still holds.
  template <typename Visit>
  void ForEachHeld(Visit visit) const {
    for (const Slot& slot : slots_) {
      if (slot.held) visit(slot.view);
    }
  }
  // Forgets the routine. No task may be held.
  void Reset();

  // The source and length of the last receive.
  struct Received {
    int source = -1;
    uint64_t bytes = 0;
  } received;
  // Optional. Called when a task is enqueued or complete, and on a failure.
  std::function<void()> wake;
  // The group's number for each rank of the transport, if that has only some of them.
  std::span<const int> transport_ranks;

 private:
  // Indexes of `unfinished_`: one for each round in flight, and then these three.
  static constexpr size_t kMaxRounds = 8;
  static constexpr size_t kLocalCounter = kMaxRounds;
  static constexpr size_t kSpeculativeCounter = kMaxRounds + 1;
  static constexpr size_t kNoCounter = kMaxRounds + 2;

  struct Slot : Task {
    size_t counter;
    bool any_length;
    Slot* next_free;
  };

  Round PostCounted(size_t counter);
  void OnRoutineEnd();
  void NoteException();
  void OnEnqueued(Task& task) override;
  void OnComplete(Task& task, const plait_outcome& outcome) override;
  void OnFailing(Task& task, const plait_outcome& outcome) override;
  plait_outcome InGroup(const Slot& slot, plait_outcome outcome) const;

  const int rank_;
  DeviceStream* const stream_;
  Transport* transport_ = nullptr;
  std::list<Slot> slots_;
  Slot* free_ = nullptr;
  int held_ = 0;
  std::vector<const plait_task*> next_round_;
  std::array<int, kNoCounter + 1> unfinished_{};
  uint64_t rounds_ = 0;
  bool speculating_ = false;
  std::span<const int> local_ranks_;
  std::function<void()> on_local_success_;
  std::vector<std::vector<std::byte>> scratch_;
  size_t scratch_used_ = 0;
  std::coroutine_handle<> suspended_;
  size_t awaited_ = kNoCounter;
  std::function<bool()> condition_;
  std::optional<Fault> fault_;
  FramePool pool_;
  Routine routine_;  // Last, since its frames refer to the rest.
};

}  // namespace plait::core
