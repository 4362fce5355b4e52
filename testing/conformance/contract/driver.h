// Posts tasks to one of the plugin's groups, and checks every call and completion against plugin.h.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "testing/conformance/cases/support.h"
#include "testing/conformance/contract/loader.h"

namespace plait::conformance {

class Driver;

// The test may change `view` until it posts the task.
struct Task {
  static constexpr size_t kGuardBytes = 64;

  // What the plugin gets: the task, and its scratch space between guard bytes.
  struct Memory {
    plait_task view;
    alignas(16) std::array<std::byte, kGuardBytes + PLAIT_TASK_SCRATCH_BYTES + kGuardBytes> scratch;
  };

  Task(Driver& driver, plait_kind kind, int peer, Message message);

  // "a receive of 8 bytes from rank 1".
  std::string Describe() const;
  // That the task succeeded with the right source, length and data. By default the message fills
  // the buffer.
  ::testing::AssertionResult Succeeded(std::optional<uint64_t> sent_bytes = {}) const;
  ::testing::AssertionResult EndedWith(plait_status expected) const;

  Driver& driver;
  int peer;  // The actual peer, even for a receive from any source.
  Message message;
  plait_task view{};
  plait_fingerprint fingerprint{};

  Memory given{};
  Memory handed_back{};
  bool enqueued = false;
  std::atomic<bool> pending = false;
  bool completed = false;

  plait_outcome outcome{};  // Its pointers are null.
  std::string reason;
  std::optional<plait_fingerprint> peer_fingerprint;
  std::string wrong_data;  // What was amiss in the buffer on completion.
};

class Driver {
 public:
  // Opens a group of all ranks.
  explicit Driver(Rank& rank);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver();

  const LoadedPlugin& plugin() const { return plugin_; }
  plait_transport* transport() const { return state_->opening.transport; }

  // These make tasks, which last as long as the driver. Both sides give a message the same salt.
  Task& Send(int peer, uint64_t bytes, uint64_t salt = 0, uint32_t tag = 0);
  Task& Receive(int peer, uint64_t bytes, uint64_t salt = 0, uint32_t tag = 0);
  // An in-place collective on floats whose values are not checked.
  Task& Collective(plait_kind kind, uint64_t count);

  // The plugin's functions.
  void Post(const std::vector<Task*>& tasks);
  bool Progress();
  int Arm();
  void Abort() const;
  void Cancel(Task& task);
  void FailPeer(int peer);
  bool Supports(const plait_task& task);
  // Aborts what is pending first. Afterwards it checks that completed tasks were left alone.
  void Close();

  // Calls progress, as often as the core would, until `done` or for that long. Returns `done()`.
  bool ProgressUntil(const std::function<bool()>& done, std::chrono::milliseconds limit);
  // Throws if a task stays pending, and says that it did so `when`.
  void Await(const std::vector<Task*>& tasks, const std::string& when = "");
  // Posts a send to the next rank and a receive from the one before.
  std::vector<Task*> PostExchange(uint64_t bytes, uint64_t salt = 0);
  // Awaits the tasks, which must succeed.
  ::testing::AssertionResult Finish(const std::vector<Task*>& tasks, const std::string& when = "");
  // Two forms of one barrier over all ranks. The first calls the plugin's progress while it waits.
  void StoreBarrier();
  void StoreBarrierWithoutProgress();
  // Waits for a key in the store, without calling the plugin. Throws `complaint` on a timeout.
  void WaitForKeyWithoutProgress(const std::string& word, const std::string& complaint);

  // From now on, overwrites a task and its scratch space on completion, as the core may.
  void PoisonCompletedTasks() { poisons_ = true; }
  // How long to wait for what must happen.
  std::chrono::milliseconds timeout() const { return rank_.config().timeout / 2; }

  // The host's functions.
  static void OnComplete(const plait_task* view, const plait_outcome* outcome);
  static void OnEnqueued(const plait_task* view);
  static void OnFailing(const plait_task* view, const plait_outcome* outcome);

 private:
  // What the plugin may use for as long as the group is open.
  struct State {
    explicit State(Rank& rank) : opening(rank, Opening::kNever) {}

    Opening opening;
    std::deque<Task> tasks;
  };

  template <typename Function>
  auto Call(const char* name, bool may_complete, Function function);
  static Task* FindPending(const plait_task* view, const char* function);
  void TakeBack(Task& task, const plait_outcome* outcome);
  std::vector<std::string> Arrive();

  Rank& rank_;
  const LoadedPlugin& plugin_;
  std::unique_ptr<State> state_;
  bool open_ = true;
  bool poisons_ = false;
  std::atomic<int> pending_ = 0;
  bool wants_abort_ = false;  // The plugin has called host->failing.
  // Device tasks completed in the current call, whose data is unchecked.
  std::vector<Task*> unread_;
};

}  // namespace plait::conformance
