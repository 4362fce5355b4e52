// Runs operations on one open device plugin, in the order of their calls. Only Abort is
// thread-safe.
//
// Any failure ends the whole queue: skipping one operation would pair the later ones wrongly.
// After a fault it launches nothing more, but leaves the plugin's kernels in place until Fail: once
// they quit, later work on their streams, here and on other ranks, sees undefined data.
#pragma once

#include <algorithm>
#include <array>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/device/device_op.h"
#include "core/device/ready_list.h"
#include "core/transport/open_transport.h"
#include "plait/mutex.hpp"

namespace plait::core {

struct DeviceTransport : OpenTransport {
  void Close();

  Device* device = nullptr;
};

// A device plugin that is being opened while its group runs. Destroying this cancels the opening.
class Opening {
 public:
  virtual ~Opening() = default;
  // Nothing until the plugin is open. Throws if it cannot be opened.
  virtual std::optional<DeviceTransport> Take() = 0;
};

class DeviceQueue final : Transport {
 public:
  // `transport` is empty if it will come from SetOpening.
  DeviceQueue(DeviceOpOwner& owner, const DeviceTransport& transport)
      : owner_(owner), transport_(transport), abortable_(transport) {}
  // For the sends and receives between `rank` and `peer`.
  DeviceQueue(DeviceOpOwner& owner, int rank, int peer)
      : owner_(owner), pair_{std::min(rank, peer), std::max(rank, peer)} {}

  void SetOpening(std::unique_ptr<Opening> opening) { opening_ = std::move(opening); }
  std::unique_ptr<Opening> TakeOpening() { return std::move(opening_); }
  // A `tagged` plugin's sends and receives are independent of all else.
  void Add(DeviceOp& op, bool tagged);
  bool open() const { return static_cast<bool>(transport_); }
  const DeviceTransport& transport() const { return transport_; }
  bool busy() const { return !waiting_.empty() || !launched_.empty() || !independent_.empty(); }
  // Launches what it can. With `polls`, it also finds out what has ended. Returns whether anything
  // happened.
  bool Progress(bool polls = true);
  // Ends every operation, present and future, as soon as its buffers are free.
  void Fail(const Fault& fault);
  void Abort();
  // No operation may be left.
  void Close() { transport_.Close(); }

 private:
  void Post(std::span<const plait_task* const> tasks) override {
    batch_.insert(batch_.end(), tasks.begin(), tasks.end());
  }
  bool Supports(const plait_task& task) const override { return transport_.Supports(task); }

  void NoteFault(DeviceOp& op);
  void TakeOpened();
  bool Launch(bool polls);
  void Start(DeviceOp& op);
  bool Step(DeviceOp& op);
  bool Joins(const DeviceOp& previous, const DeviceOp& op) const;
  bool StepFirstBatch();
  void PostBatch();
  bool RetireFinished();
  void Retire(DeviceOp& op);

  DeviceOpOwner& owner_;
  DeviceTransport transport_;
  std::unique_ptr<Opening> opening_;
  std::array<int, 2> pair_{};
  // By whether it is for a capture, which keeps a stream to itself until it ends.
  std::array<Device::Pooled, 2> branches_;
  std::list<DeviceOp*> waiting_;   // Not yet wholly on their streams.
  std::list<DeviceOp*> launched_;  // Their routines have ended.
  ReadyList independent_;
  std::vector<const plait_task*> batch_;
  std::optional<Fault> fault_;
  bool failed_ = false;

  Mutex abort_mutex_;
  OpenTransport abortable_ PLAIT_GUARDED_BY(abort_mutex_);  // Abort's copy of `transport_`.
  bool aborted_ PLAIT_GUARDED_BY(abort_mutex_) = false;
};

}  // namespace plait::core
