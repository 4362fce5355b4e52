// One operation on device memory: its routine, and all that the routine has under way. The engine's
// lock guards it.
#pragma once

#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "core/algorithms/context.h"
#include "core/device/device.h"
#include "core/operation/validate.h"

namespace plait::core {

class Work final : TaskOwner {
 public:
  struct Pause : std::suspend_always {
    void await_suspend(std::coroutine_handle<> routine) const { work->suspended_ = routine; }

    Work* work;
  };
  struct Received {
    int source;
    uint64_t bytes;
  };

  // A `staged` one works on the core's stream, once the task's has reached the point where it is
  // now. Any other works on the task's stream.
  Work(Device& device, const plait_task& task, const GroupInfo& group, uint64_t stage_bytes,
       bool staged);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  // For routines.

  const plait_task& task() const { return task_; }
  Device& device() const { return device_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  int RankAt(int distance) const { return ((rank_ + distance) % size_ + size_) % size_; }
  uint64_t stage_bytes() const { return stage_bytes_; }
  static std::pmr::memory_resource* pool() { return std::pmr::new_delete_resource(); }
  bool Supports(const plait_task& task) const { return carrier_->Supports(task); }

  // Adds to the next round. The core's own receives must arrive whole.
  void Add(const plait_task& task, bool users = false);
  // Awaiting it waits until the round's tasks are complete, or on their stream.
  Pause Post();
  // `condition` is polled.
  Pause Until(std::function<bool()> condition);
  // Valid until the work ends.
  Bytes Scratch(Device::Place place, uint64_t bytes);
  void Copy(ConstBytes from, Bytes to);
  // On the device. False if it cannot.
  bool Reduce(const plait_task& task, std::span<const void* const> inputs, Bytes output);
  // These two record a failure of the device, and are then true.
  // Whether a staged task's buffers may be touched.
  bool Ready();
  // Whether all copies and reductions so far are over.
  bool Drained();

  // Of the last receive.
  Received received{-1, 0};

  // For the driver.

  // `make` returns the routine.
  template <typename Make>
  void Start(Carrier& carrier, Make make) {
    carrier_ = &carrier;
    rounds_ = 0;
    routine_ = make(*this);
    suspended_ = routine_.handle();
  }
  bool started() const { return carrier_ != nullptr; }
  // Resumes the routine once, if it can go on.
  bool Step();
  // Lets go of nothing, but starts nothing more.
  void Halt(const Fault& fault);
  // Whether the routine has ended well. What it put on the stream may still be under way.
  bool posted() const { return !fault_ && routine_.handle() && routine_.handle().done(); }
  bool awaits_carrier() const { return unplaced_ != 0; }
  // Whether it has ended, well or badly, and nothing touches its buffers.
  bool Over() { return (fault_ || posted()) && slots_.empty() && Drained(); }
  std::optional<Fault>& fault() { return fault_; }
  // The only task of its first round, while the carrier holds that.
  const plait_task* opening_task() const {
    return rounds_ == 1 && slots_.size() == 1 ? &slots_.front().view : nullptr;
  }
  bool Owns(const plait_task& task) const { return Task::Of(&task).owner == this; }

  // It may not start until its fingerprint has been compared.
  bool awaits_check = false;
  // It must reach the plugin together with the one before it.
  bool joins_previous = false;
  // Until it is on its stream.
  std::optional<Device::Ticket> ticket;
  // For a driver that does not poll a waiting work. Called when its round is complete or enqueued.
  std::function<void()> wake;
  // It waits for another work, which will clear this and wake it.
  bool parked = false;

 private:
  struct Slot : Task {
    std::list<Slot>::iterator position;
    bool users;
    bool enqueued;
  };

  void OnComplete(Task& task, const plait_outcome& outcome) override;
  void OnEnqueued(Task& task) override;
  bool Passed(bool& awaited);
  void NoteException();

  Device& device_;
  const plait_task& task_;
  int rank_;
  int size_;
  uint64_t stage_bytes_;
  void* stream_;
  Carrier* carrier_ = nullptr;
  // Marks the task's stream until that is ready, and then the work's own copies. It is there from
  // the start, so that nothing can be under way with no means to wait for it.
  Device::Loan event_;
  bool awaits_stream_;
  bool awaits_copies_ = false;
  bool unfenced_ = false;
  std::vector<Device::Loan> scratch_;
  std::list<Slot> slots_;
  std::vector<const plait_task*> next_round_;
  int unplaced_ = 0;  // Tasks that are neither complete nor on their stream.
  int rounds_ = 0;
  std::function<bool()> condition_;
  std::optional<Fault> fault_;
  std::coroutine_handle<> suspended_;
  Routine routine_;
};

class WorkOwner {
 public:
  virtual void OnWorkEnqueued(Work& work) = 0;
  // Whoever ran the work has forgotten it.
  virtual void OnWorkOver(Work& work) = 0;

 protected:
  ~WorkOwner() = default;
};

}  // namespace plait::core
