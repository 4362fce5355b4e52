// What device memory adds to a request: which plugin takes it, and its DeviceOp. Not thread-safe.
//
//                   Send or receive                     Collective
//   Device plugin   The DeviceQueue, and then perhaps   The DeviceQueue, while the group's executor
//                   a confirmation through Staging      runs the mismatch check and waits for it
//   Staged          Staging                             The group's executor
#pragma once

#include <string>

#include "core/device/device_queue.h"
#include "core/device/staging.h"
#include "core/engine/config.h"
#include "core/registry/backend.h"
#include "core/request/requests.h"
#include "core/transport/transports.h"

namespace plait::core {

class DeviceRequests final : DeviceOpOwner {
 public:
  DeviceRequests(const Backend& backend, const DeviceTransport& transport, const GroupInfo& group,
                 const EngineConfig& config, Requests& requests, Transports& transports);

  // Validates the operation and makes its DeviceOp, or throws. If the other ranks must be asked to
  // open a device plugin for it, returns that plugin.
  const Backend* Prepare(const plait_op& op, Request& request);
  // Starts to open the plugin, unless the group has one.
  void Open(const std::string& backend);
  // Hands the DeviceOp to its runner, or throws.
  void Start(Request& request);
  // The host's part of a collective.
  Routine HostRoutine(Team& team, Request& request) const;

  bool busy() const { return queue_.busy() || staging_.busy(); }
  bool must_poll() const { return queue_.busy() || staging_.must_poll(); }
  // Returns whether anything happened.
  [[gnu::noinline]] bool Progress(Time now);
  // As Progress, but never throws.
  [[gnu::noinline]] void ProgressAfterPost();
  DeviceQueue& queue() { return queue_; }

  Time last_activity;  // The pause between polls grows from here.

 private:
  const Backend* BackendFor(const plait_memory_provider* provider) const;
  bool NeedsConfirmation() const;
  void OnEnqueued(DeviceOp& op) override;
  void OnFinished(DeviceOp& op) override;

  const Backend& backend_;
  const GroupInfo& group_;
  const EngineConfig& config_;
  Requests& requests_;
  Transports& transports_;
  const Backend* device_backend_;  // Null until "auto" has met one.
  std::string opened_backend_;     // Empty until one is open, or being opened.
  int bound_device_ = -1;
  DeviceQueue queue_;
  Staging staging_;
};

}  // namespace plait::core
