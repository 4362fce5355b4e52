// Gloo's TCP device and its I/O thread, which the groups at one address share.
#pragma once

#include <gloo/transport/tcp/device.h>

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "plait/mutex.hpp"
#include "plugins/boundary/timer.h"

namespace plait::gloo_plugin {

// Gloo's Handler, whatever parameters this version of it has.
template <typename Method>
class HandlerWith;
template <typename... Parameters>
class HandlerWith<void (gloo::transport::tcp::Handler::*)(Parameters...)>
    : public gloo::transport::tcp::Handler {
  void handleEvents(Parameters... /*unused*/) final { OnEvents(); }
  virtual void OnEvents() = 0;
};

class Device final : HandlerWith<decltype(&gloo::transport::tcp::Handler::handleEvents)> {
 public:
  // `address` is numeric, since Gloo mishandles a failed look-up.
  static std::shared_ptr<Device> At(const std::string& address);
  explicit Device(const std::string& address);
  ~Device() override;

  gloo::transport::Device& get() const { return *device_; }

  // Returns when `step` has run, or throws what it threw. No event is handled meanwhile.
  void RunOnIoThread(std::function<void()> step);

  // Closing a pair waits for an iteration of the I/O loop, which takes 10 ms if the
  // loop is idle. While a FastLoop lives, a timer keeps waking the loop.
  class FastLoop {
   public:
    explicit FastLoop(Device& device);
    FastLoop(const FastLoop&) = delete;
    FastLoop& operator=(const FastLoop&) = delete;
    ~FastLoop() { --device_.fast_loops_; }

   private:
    Device& device_;
  };

 private:
  void OnEvents() override;

  plugin::Timer timer_;
  std::atomic<int> fast_loops_ = 0;
  bool thread_is_set_up_ = false;  // Gloo's thread can be reached only when it calls OnEvents.
  std::shared_ptr<gloo::transport::Device> device_;
  Mutex mutex_;
  std::vector<std::packaged_task<void()>> steps_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::gloo_plugin
