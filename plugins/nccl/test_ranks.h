// For the tests here: forked ranks, each with a simulated GPU.
#pragma once

#include <cuda.h>

#include <functional>
#include <thread>

#include "testing/devices/cuda_controls.h"
#include "testing/devices/gate.h"
#include "testing/devices/nccl_controls.h"
#include "testing/harness/engines.h"

namespace plait::testing {

using namespace std::chrono_literals;
using conformance::accelerator;
using conformance::Exercise;
using conformance::Message;
using conformance::PassesAround;
using conformance::Works;
using simulated::Cuda;
using simulated::Nccl;

inline void UseDevice(int device) {
  accelerator = new tools::Accelerator(MemoryProviderOf("nccl"), device);
}

inline auto RunOn(const char* backend, int size, const std::function<void(const Group&)>& body) {
  return RunRanks(size, [&](GroupConfig config) {
    config.backend = backend;
    const Group world = Group::Create(config);
    UseDevice(world.Device(MemoryProviderOf("nccl")));
    body(world);
  });
}

inline auto RunNccl(int size, const std::function<void(const Group&)>& body) {
  return RunOn("nccl", size, body);
}

// Records what a group's callback for device failures is told. It must outlive the group's use.
class FailureWitness {
 public:
  struct Failure {
    plait_status status;
    std::string message;
    bool has_graphs;
    bool stream_was_held;  // What followed the failed kernel had not run yet.
  };

  // The callback takes `delay` before it looks at the stream.
  explicit FailureWitness(const Group& group, std::chrono::milliseconds delay = {})
      : group_(group), delay_(delay) {
    const auto callback = [](void* context, plait_status status, const char* message,
                             int32_t has_graphs) {
      auto& self = *static_cast<FailureWitness*>(context);
      std::this_thread::sleep_for(self.delay_);
      self.failure_.set_value({status, message, has_graphs != 0, !self.follower_ran_});
    };
    Check(plait_group_on_device_failure(group.get(), callback, this));
  }
  ~FailureWitness() {
    plait_group_on_device_failure(group_.get(), nullptr, nullptr);
    accelerator->Finish(accelerator->stream());
  }

  // Stands for an optimizer's step.
  void LaunchFollower() {
    simulated::Launch(static_cast<simulated::Stream*>(accelerator->stream()),
                      [this] { follower_ran_ = true; });
  }
  bool was_told() const { return told_.wait_for(0s) == std::future_status::ready; }
  Failure Await() { return told_.get(); }

 private:
  const Group& group_;
  const std::chrono::milliseconds delay_;
  std::atomic<bool> follower_ran_ = false;
  std::promise<Failure> failure_;
  std::future<Failure> told_ = failure_.get_future();
};

}  // namespace plait::testing
