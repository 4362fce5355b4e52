// What device memory adds to a request: which plugin takes it, and its DeviceOp. Not thread-safe.
//
//                   Send or receive                     Collective
//   Device plugin   A DeviceQueue, while Staging runs   A DeviceQueue, while the group's executor
//                   its check on the host               runs the mismatch check and waits for it
//   Staged          Staging                             The group's executor
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/device/device_queues.h"
#include "core/device/replay_monitor.h"
#include "core/device/staging.h"
#include "core/engine/abort_barrier.h"
#include "core/engine/config.h"
#include "core/engine/failure_callback.h"
#include "core/engine/launch_agreement.h"
#include "core/registry/backend.h"
#include "core/request/requests.h"
#include "core/transport/transports.h"

namespace plait::core {

class DeviceRequests final : DeviceOpOwner {
 public:
  DeviceRequests(const Backend& backend, const DeviceTransport& transport, const GroupInfo& group,
                 const EngineConfig& config, const std::shared_ptr<Membership>& membership,
                 Requests& requests, Transports& transports);

  // Validates the operation and makes its DeviceOp, or throws. `previous` is the request before it
  // in its batch, if any. If the other ranks must be asked to open a device plugin for it, returns
  // that plugin.
  const Backend* Prepare(const plait_op& op, Request& request, const Request* previous);
  // Starts to open the plugin for the whole group, unless that has begun.
  void Open(const std::string& backend);
  // Hands the DeviceOp to its runner, or throws.
  void Start(Request& request);
  // The host's part of a collective.
  Routine HostRoutine(Team& team, Request& request) const;
  // Tells the application here and on the other ranks, and then ends all operations on the device
  // plugin.
  void Fail(const Fault& fault);

  bool busy() const { return queues_.busy() || staging_.busy(); }
  bool must_poll() const { return queues_.busy() || staging_.must_poll(); }
  // Returns whether anything happened.
  [[gnu::noinline]] bool Progress(Time now);
  // Only launches, since asking a device what has ended costs microseconds. Never throws.
  [[gnu::noinline]] void ProgressAfterPost();
  // Of the device plugin, which an operation has used.
  bool blocks_streams() const { return !tagged(); }
  DeviceQueues& queues() { return queues_; }
  ReplayMonitor& replays() { return replays_; }

  AbortScope ScopeOfAbort() const {
    return replays_.IsRunning() ? AbortScope::kReplays : AbortScope::kOperations;
  }

  // These three are thread-safe. The device is negative until an operation has bound the group.
  AbortBarrier& abort_barrier() { return abort_barrier_; }
  FailureCallback& failure_callback() { return failure_callback_; }
  int bound_device() const { return bound_device_.load(std::memory_order_relaxed); }

  Time last_activity;  // The pause between polls grows from here.

 private:
  const Backend* BackendFor(const plait_memory_provider* provider) const;
  void Bind(const Backend& plugin, int device);
  DeviceChoice Choice() const;
  void CheckCapturable(const Backend* plugin, const Device& device, const plait_task& task);
  void StartInPair(Request& request);
  bool tagged() const { return device_backend_->Has(PLAIT_CAPABILITY_TAGGED); }
  bool NeedsConfirmation(const DeviceOp& op) const;
  void BeforeAbort(const Fault& fault) override;
  void OnStarting(DeviceOp& op) override;
  void OnEnqueued(DeviceOp& op) override;
  void OnFault(DeviceOp& op) override;
  void OnFinished(DeviceOp& op) override;
  void AdvanceCheck(DeviceOp& op);

  const Backend& backend_;
  const GroupInfo& group_;
  const EngineConfig& config_;
  Requests& requests_;
  Transports& transports_;
  const Backend* device_backend_;  // Null until "auto" has met one.
  std::string opened_backend_;     // Empty until one is open, or being opened, for the whole group.
  std::atomic<int> bound_device_ = -1;
  uint64_t last_ticket_ = 0;  // Of a collective.
  LaunchAgreement agreement_;
  DeviceQueues queues_;
  Staging staging_;
  ReplayMonitor replays_;
  FailureCallback failure_callback_;
  AbortBarrier abort_barrier_;
};

}  // namespace plait::core
