#include "pytorch/csrc/device_call.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "ddp/libtorch/tensors.h"
#include "pytorch/csrc/tensors.h"

namespace plait::pytorch {

DeviceCall::DeviceCall(const Placement& placement, std::span<Op> ops,
                       std::function<void()> epilogue)
    : device_(placement.device),
      epilogue_(std::move(epilogue)),
      origin_(device_->current_stream()),
      stream_(origin_),
      key_{.captured = device_->IsCaptured(origin_)},
      not_enqueued_(ops.size()),
      watch_(placement.failures) {
  if (blocks_stream() && std::ranges::all_of(ops, IsP2p)) {
    for (const Op& op : ops) key_.peers.push_back(op.peer);
    std::ranges::sort(key_.peers);
    key_.peers.erase(std::ranges::unique(key_.peers).begin(), key_.peers.end());
  }
  if (placement.async) stream_ = device_->StreamFor(key_);
  // The core copies a message to this rank by itself, and calls no hooks for it.
  uses_hooks_ = !key_.peers.empty() && !captured() && stream_ != origin_ &&
                !std::ranges::binary_search(key_.peers, placement.rank);
  if (uses_hooks_) watch_.MarkNeedsWait();
  if (stream_ != origin_) {
    event_ = device_->TakeEvent();
    event_->record(origin_);
    if (!uses_hooks_) event_->block(stream_);
  }
  static constexpr plait_op_hooks kScratchHooks{sizeof(plait_op_hooks), 0, Allocate};
  static constexpr plait_op_hooks kAllHooks{sizeof(plait_op_hooks), 0, Allocate, OnStarting,
                                            OnEachEnqueued};
  void* const handle = libtorch::detail::StreamHandle(stream_);
  for (Op& op : ops) {
    op.On(device_->provider(), stream_.device_index(), handle);
    op.hooks = uses_hooks_ ? &kAllHooks : &kScratchHooks;
    op.hooks_context = this;
    op.coalesce = 1;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for lack of memory.
DeviceCall::~DeviceCall() {
  if (event_) device_->Recycle(std::move(*event_));
}

// On the operation's own stream, so it can be freed as soon as the operation is enqueued.
void* DeviceCall::Allocate(void* context, uint64_t bytes) noexcept {
  auto& self = *static_cast<DeviceCall*>(context);
  try {
    const c10::StreamGuard on_stream(self.stream_);
    const auto options = at::device(self.stream_.device()).dtype(at::kByte);
    return self.scratch_.emplace_back(at::empty({static_cast<int64_t>(bytes)}, options))
        .mutable_data_ptr();
  } catch (const std::exception&) {
    return nullptr;
  }
}

void DeviceCall::OnStarting(void* context) noexcept {
  auto& self = *static_cast<DeviceCall*>(context);
  try {
    if (self.event_ && !std::exchange(self.has_started_, true)) self.event_->block(self.stream_);
  } catch (...) {
    self.hook_error_ = std::current_exception();
  }
}

void DeviceCall::OnEachEnqueued(void* context) noexcept {
  auto& self = *static_cast<DeviceCall*>(context);
  if (--self.not_enqueued_ != 0) return;
  self.watch_.MarkEnqueued();
  try {
    if (self.event_) self.event_->record(self.stream_);
  } catch (...) {
    self.hook_error_ = std::current_exception();
  }
}

void DeviceCall::OnEnqueued() {
  watch_.MarkEnqueued();
  if (hook_error_) std::rethrow_exception(hook_error_);
  if (uses_hooks_ && !epilogue_) return;
  // Not in a hook, where it would hold up the group if it had to wait for its stream.
  stream_ = StreamAfter();
  if (epilogue_) {
    const c10::StreamGuard on_stream(stream_);
    epilogue_();
  }
  if (event_) event_->record(stream_);
}

// A capture cannot end until every stream that has branched off has joined it again.
void DeviceCall::OnFailed() {
  if (!captured() || !event_) return;
  try {
    event_->record(stream_);
    event_->block(origin_);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the capture has failed already.
  }
}

void DeviceCall::MakeWait(const c10::Stream& follower) {
  if (follower == stream_) return;
  // A call on the current stream is nearly always followed only there, and gets no event up front.
  if (!event_) event_.emplace(device_->TakeEvent()).record(stream_);
  event_->block(follower);
}

void DeviceCall::Follow() {
  const c10::Stream current = device_->current_stream();
  MakeWait(current);
  origin_follows_ |= current == origin_;
}

// By now a receive's own stream may have later ones, which may depend on what follows this one.
c10::Stream DeviceCall::StreamAfter() {
  if (!uses_hooks_) return stream_;
  const c10::Stream follower = device_->StreamFor({.peers = key_.peers, .follows = true});
  MakeWait(follower);
  return follower;
}

void DeviceCall::Protect(std::span<const at::Tensor> tensors) const {
  for (const at::Tensor& each : tensors) {
    c10::impl::VirtualGuardImpl(stream_.device_type())
        .recordDataPtrOnStream(each.storage().data_ptr(), stream_);
  }
}

}  // namespace plait::pytorch
