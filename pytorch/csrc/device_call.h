// What a device adds to an Operation: its stream, the order between that and the program's streams,
// and its scratch. The Operation's mutex guards it, except in Plait's hooks. Those run only until
// the operation is enqueued.
#pragma once

#include <ATen/ATen.h>

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "pytorch/csrc/device_failures.h"
#include "pytorch/csrc/devices.h"

namespace plait::pytorch {

struct Placement {
  std::shared_ptr<Device> device;
  std::shared_ptr<DeviceFailures> failures;
  bool async;  // It gets a stream of the group's, and not the current one.
  int rank;
};

class DeviceCall {
 public:
  // Places `ops` after what is on the current stream. `epilogue` puts work after them.
  DeviceCall(const Placement& placement, std::span<Op> ops, std::function<void()> epilogue);
  DeviceCall(const DeviceCall&) = delete;
  DeviceCall& operator=(const DeviceCall&) = delete;
  ~DeviceCall();

  bool blocks_stream() const { return device_->blocks_streams(); }
  bool captured() const { return key_.captured; }
  // Whether the caller must wait until it is enqueued. Otherwise a wait for it would also wait for
  // what gets onto its stream meanwhile.
  bool must_be_enqueued_now() const { return blocks_stream() && !uses_hooks_; }
  bool origin_follows() const { return origin_follows_; }
  DeviceFailures::Entry& watch() { return watch_; }

  // Call one of these two once it is enqueued, or has failed. The first may throw.
  void OnEnqueued();
  void OnFailed();
  // Makes the current stream wait for it.
  void Follow();
  // A stream that waits for it, and for no later operation.
  c10::Stream StreamAfter();
  // Keeps PyTorch from reusing their memory before its stream has passed it.
  void Protect(std::span<const at::Tensor> tensors) const;
  std::vector<at::Tensor> TakeScratch() { return std::move(scratch_); }

 private:
  static void* Allocate(void* context, uint64_t bytes) noexcept;
  static void OnStarting(void* context) noexcept;
  static void OnEachEnqueued(void* context) noexcept;
  void MakeWait(const c10::Stream& follower);

  const std::shared_ptr<Device> device_;
  const std::function<void()> epilogue_;
  const c10::Stream origin_;  // The caller's stream, which owns the temporaries.
  c10::Stream stream_;
  StreamKey key_;
  // A send or receive may have to wait for its peer before it is launched, and the caller does not.
  bool uses_hooks_ = false;
  bool has_started_ = false;
  size_t not_enqueued_ = 0;
  std::exception_ptr hook_error_;
  bool origin_follows_ = false;
  // Marks the inputs on `origin_`, and then the end on `stream_`.
  std::optional<c10::Event> event_;
  std::vector<at::Tensor> scratch_;
  DeviceFailures::Entry watch_;
};

}  // namespace plait::pytorch
