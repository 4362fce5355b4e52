// Keeps a program from going on with the undefined results of a group's failed kernels, as
// TORCH_NCCL_ASYNC_ERROR_HANDLING asks. Thread-safe.
//
// A wait on a device only makes a stream wait, so it reports an operation as done that may yet
// fail. No exception can then stop the work that follows it. Only ending the process can.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "plait/mutex.hpp"
#include "plait/plait.hpp"
#include "pytorch/csrc/devices.h"

namespace plait::pytorch {

struct FailurePolicy {
  static FailurePolicy FromEnvironment();

  bool ends_process = true;
  bool waits_on_host = false;  // A wait lasts until its operation is complete.
};

class DeviceFailures {
 public:
  // One operation on a device. It must not outlive its requests.
  class Entry {
   public:
    explicit Entry(std::shared_ptr<DeviceFailures> owner);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

    const FailurePolicy& policy() const { return owner_->policy_; }
    void SetRequests(std::span<const Request> requests);
    // All its requests are on their stream.
    void MarkEnqueued() { enqueued_ = true; }
    // The program has to wait for it, since synchronizing the device may not cover it.
    void MarkNeedsWait() { needs_wait_ = true; }
    // Around a call of the program's that is about to raise any failure of the group. The second
    // returns that failure.
    void BeginCall();
    std::optional<Error> EndCall();
    // Before the program is told that it is done. Returns the failure instead, if that has come.
    std::optional<Error> ReportDone();
    // For its failure, if that comes after it was reported done.
    void OnLateFailure(const std::string& message) { owner_->OnLateFailure(message); }

   private:
    friend DeviceFailures;

    // Whether it is on its stream, and not known to have succeeded.
    bool IsUnsettled() const;
    bool IsRunning() const;

    const std::shared_ptr<DeviceFailures> owner_;
    const uint64_t number_;  // In the order of the calls of all groups.
    std::list<Entry*>::iterator place_;
    std::atomic<bool> enqueued_ = false;
    std::atomic<bool> needs_wait_ = false;
    // The owner's mutex guards the rest.
    std::span<const Request> requests_;
    int calls_ = 0;
    bool reported_done_ = false;
  };

  // Returns the group, which keeps its watch alive, and that watch.
  static std::pair<std::shared_ptr<const Group>, std::shared_ptr<DeviceFailures>> Watch(
      Group group, FailurePolicy policy, std::shared_ptr<Devices> devices);
  DeviceFailures(FailurePolicy policy, std::shared_ptr<Devices> devices)
      : policy_(policy), devices_(std::move(devices)) {}

  // The program is about to abort the group, and knows what becomes of its operations. The other
  // ranks do not, so this spares them a needless failure, and any undefined data.
  void BeforeAbort();
  // Waits for the operations that were reported done, since closing the group would abort them.
  // Each has a timeout.
  void AwaitReportedDone(void (*while_waiting)());
  // The same, and also for graphs that are being replayed on the current streams.
  void Drain(void (*while_waiting)());
  // Drains all groups, so that this process's exit fails nothing on another rank.
  static void DrainAll(void (*while_waiting)());

 private:
  // The numbers of a group's operations that have not ended.
  struct Pending {
    uint64_t first = UINT64_MAX;
    uint64_t first_followed = UINT64_MAX;
    uint64_t last = 0;
  };

  static std::vector<std::shared_ptr<DeviceFailures>> All();
  void Disarm();
  Pending FindPending();
  bool MaySettle();
  void AbortWithFollowers();
  void OnFailure(const Error& failure, bool has_graphs);
  void OnLateFailure(const std::string& message);
  void EndProcessOrWarn(const std::string& message) PLAIT_REQUIRES(mutex_);
  std::optional<Error> Tell() PLAIT_REQUIRES(mutex_);
  bool AnyReportedDoneIsRunning();

  const FailurePolicy policy_;
  const std::shared_ptr<Devices> devices_;
  std::weak_ptr<const Group> group_;  // Set before anyone else has this.
  Mutex mutex_;
  std::condition_variable called_;
  std::list<Entry*> entries_ PLAIT_GUARDED_BY(mutex_);
  std::optional<Error> failure_ PLAIT_GUARDED_BY(mutex_);
  // The process is spared only if the program gets `failure_` as an exception.
  bool must_tell_ PLAIT_GUARDED_BY(mutex_) = false;
  bool armed_ PLAIT_GUARDED_BY(mutex_) = true;
  bool warned_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::pytorch
