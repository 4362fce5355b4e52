#include "pytorch/csrc/devices.h"

#include <cstddef>
#include <iterator>
#include <string_view>

#include "ddp/libtorch/tensors.h"

namespace plait::pytorch {
namespace {

// PyTorch's pool for CUDA has no more.
constexpr size_t kMaxStreams = 32;
// That is another pool than the one which programs take their own streams from.
constexpr int kHighPriority = -1;

plait_backend_info InfoOf(const std::string& backend) {
  plait_backend_info info{sizeof(plait_backend_info)};
  Check(plait_backend_describe(backend.c_str(), &info));
  return info;
}

}  // namespace

uint64_t CapabilitiesOf(const std::string& backend) { return InfoOf(backend).capabilities; }

Device::Device(c10::Device device, const std::string& backend) : device_(device) {
  const auto [name, provider] = libtorch::detail::FindProvider(device, backend);
  const bool runs_on_it = name == backend || std::string_view(InfoOf(backend).name) == "auto";
  const uint64_t style =
      CapabilitiesOf(name) & (PLAIT_CAPABILITY_ON_DEVICE | PLAIT_CAPABILITY_TAGGED);
  provider_ = provider;
  blocks_streams_ = runs_on_it && style == PLAIT_CAPABILITY_ON_DEVICE;
}

bool Device::IsCaptured(const c10::Stream& stream) {
  if (provider_->struct_size <= offsetof(plait_memory_provider, stream_capture) ||
      provider_->stream_capture == nullptr) {
    return false;
  }
  // The default stream cannot be captured.
  void* const handle = libtorch::detail::StreamHandle(stream);
  uint64_t capture = 0;
  if (handle != nullptr) Check(provider_->stream_capture(handle, &capture));
  if (capture != 0) has_graphs_ = true;
  return capture != 0;
}

c10::Stream Device::StreamFor(const StreamKey& key) {
  const MutexLock lock(mutex_);
  const auto [place, is_new] = streams_.try_emplace(key);
  std::optional<c10::Stream>& stream = place->second;
  if (is_new && streams_.size() > kMaxStreams && !key.peers.empty()) {
    stream = (std::next(place) != streams_.end() ? std::next(place) : std::prev(place))->second;
  } else if (is_new) {
    try {
      stream = c10::impl::VirtualGuardImpl(device_.type())
                   .getNewStream(device_, key.peers.empty() ? 0 : kHighPriority);
    } catch (const c10::Error&) {
      stream.reset();
    }
  }
  return stream ? *stream : current_stream();
}

c10::Event Device::TakeEvent() {
  const MutexLock lock(mutex_);
  if (events_.empty()) return {device_.type()};
  c10::Event event = std::move(events_.back());
  events_.pop_back();
  return event;
}

void Device::Recycle(c10::Event event) {
  const MutexLock lock(mutex_);
  events_.push_back(std::move(event));
}

std::shared_ptr<Device> Devices::Of(c10::Device device) {
  const MutexLock lock(mutex_);
  const std::pair key(device.type(), device.index());
  if (const auto found = devices_.find(key); found != devices_.end()) return found->second;
  return devices_[key] = std::make_shared<Device>(device, backend_);
}

void Devices::Synchronize(std::optional<c10::Device> bound) {
  MutexLock lock(mutex_);
  const auto used = devices_;
  lock.unlock();
  for (const auto& [key, device] : used) {
    const c10::Stream stream = device->current_stream();
    TORCH_CHECK(!device->IsCaptured(stream),
                "a barrier waits on the host, and cannot be captured into a graph; call it outside "
                "the capture");
    stream.synchronize();
  }
  if (bound && !bound->is_cpu()) CurrentStream(*bound).synchronize();
}

std::vector<c10::Event> Devices::MarkReplays() {
  const MutexLock lock(mutex_);
  std::vector<c10::Event> events;
  for (const auto& [key, device] : devices_) {
    if (device->has_graphs()) events.emplace_back(key.first).record(device->current_stream());
  }
  return events;
}

}  // namespace plait::pytorch
