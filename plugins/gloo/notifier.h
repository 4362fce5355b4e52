// How the threads that wait inside Gloo tell progress that it has work.
#pragma once

#include <sys/eventfd.h>

#include <atomic>

#include "plugins/boundary/file.h"

namespace plait::gloo_plugin {

class Notifier {
 public:
  void Notify() {
    any_ = true;
    if (armed_.exchange(false)) eventfd_write(event_.get(), 1);
  }
  // Whether Notify was called since the last time.
  bool Take() { return any_.load(std::memory_order_relaxed) && any_.exchange(false); }
  // Implements the plugin's `arm`.
  int Arm() {
    eventfd_t stale = 0;
    eventfd_read(event_.get(), &stale);
    armed_ = true;
    return any_ ? -1 : event_.get();
  }

 private:
  plugin::File event_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "an event descriptor"};
  std::atomic<bool> any_ = false;
  std::atomic<bool> armed_ = false;
};

}  // namespace plait::gloo_plugin
