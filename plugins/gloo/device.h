// Gloo's TCP device and its I/O thread, which the groups at one address share.
#pragma once

#include <gloo/transport/tcp/device.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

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

  // For a context with a pair that began to connect and did not finish. A Gloo whose pairs share a
  // listener still calls that pair when the connection comes, so it must outlive the I/O thread.
  void Abandon(std::shared_ptr<gloo::transport::Context> context);

  // Connecting or closing a pair waits for a turn of the I/O loop, which takes 10 ms if the loop is
  // idle. While one of these lives, the loop keeps turning.
  class Hurry {
   public:
    explicit Hurry(Device& device);
    Hurry(const Hurry&) = delete;
    Hurry& operator=(const Hurry&) = delete;
    ~Hurry() { --device_.hurries_; }

   private:
    Device& device_;
  };

 private:
  void OnEvents() override;

  plugin::Timer timer_;
  std::atomic<int> hurries_ = 0;
  bool adopted_ = false;  // Gloo's thread, which can be reached only when it calls here.
  std::shared_ptr<gloo::transport::Device> device_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<gloo::transport::Context>> abandoned_;  // Guarded by mutex_.
};

}  // namespace plait::gloo_plugin
