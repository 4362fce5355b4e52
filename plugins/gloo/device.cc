#include "plugins/gloo/device.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <map>
#include <optional>
#include <utility>

#include "plait/mutex.hpp"
#include "plugins/boundary/threads.h"
#include "plugins/gloo/system_limits.h"

namespace plait::gloo_plugin {
namespace {

constexpr std::chrono::microseconds kFastLoopPeriod{200};

using TcpDevice = gloo::transport::tcp::Device;

// Debian's Gloo has no such call.
template <typename Tcp>
constexpr bool kCanShutDown = requires(Tcp& device) { device.shutdown(); };

template <typename Tcp>
void ShutDown(Tcp& device) {
  if constexpr (kCanShutDown<Tcp>) device.shutdown();
}

}  // namespace

std::shared_ptr<Device> Device::At(const std::string& address) {
  struct Devices {
    Mutex mutex;
    // By process too, since a forked child lacks its parent's thread.
    std::map<std::pair<pid_t, std::string>, std::weak_ptr<Device>> known PLAIT_GUARDED_BY(mutex);
  };
  static Devices& devices = *new Devices;
  const MutexLock lock(devices.mutex);
  std::weak_ptr<Device>& known = devices.known[{getpid(), address}];
  std::shared_ptr<Device> device = known.lock();
  if (!device) known = device = std::make_shared<Device>(address);
  return device;
}

Device::Device(const std::string& address) {
  const plugin::WithoutSignals without_signals;
  try {
    device_ = gloo::transport::tcp::CreateDevice(address.c_str());
    static_cast<TcpDevice&>(*device_).registerDescriptor(timer_.descriptor(), EPOLLIN, this);
  } catch (const std::exception& error) {
    throw Explain("start Gloo at " + address, error, PLAIT_ERROR_SYSTEM);
  }
  timer_.Set(kFastLoopPeriod);
}

Device::~Device() {
  // A loop that can be shut down ends only after an idle iteration, so the timer must not wake it.
  std::optional<FastLoop> fast_loop;
  if (!kCanShutDown<TcpDevice>) fast_loop.emplace(*this);
  ShutDown(static_cast<TcpDevice&>(*device_));
  device_.reset();
}

void Device::RunOnIoThread(std::function<void()> step) {
  MutexLock lock(mutex_);
  std::future<void> done = steps_.emplace_back(std::move(step)).get_future();
  lock.unlock();
  const FastLoop fast_loop(*this);
  done.get();
}

Device::FastLoop::FastLoop(Device& device) : device_(device) {
  ++device.fast_loops_;
  device.timer_.Set(kFastLoopPeriod);
}

void Device::OnEvents() {
  if (!std::exchange(thread_is_set_up_, true)) {
    pthread_setname_np(pthread_self(), "plait-gloo-io");
    plugin::StopPreempting(pthread_self());
  }
  timer_.Set({});
  if (fast_loops_ != 0) timer_.Set(kFastLoopPeriod);
  const MutexLock lock(mutex_);
  for (std::packaged_task<void()>& step : std::exchange(steps_, {})) step();
}

}  // namespace plait::gloo_plugin
