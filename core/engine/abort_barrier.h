// Aborting a device plugin can release the other ranks' kernels with undefined results. So a rank
// aborts only once every other has told its application, or has nothing on the device. Thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/membership/membership.h"

namespace plait::core {

class AbortBarrier {
 public:
  explicit AbortBarrier(const std::shared_ptr<Membership>& membership) : membership_(membership) {}

  // Before the first launch on a plugin whose abort has that effect.
  void Arm();
  bool armed() const { return armed_; }
  // Announces the failure, and waits for the other ranks, up to kAbortBarrierTimeout. This rank's
  // application must have been told. Never throws.
  void Pass(plait_status status, const std::string& message, AbortScope scope);

 private:
  const std::weak_ptr<Membership> membership_;
  std::atomic<bool> armed_ = false;
  std::atomic<bool> passed_ = false;
};

}  // namespace plait::core
