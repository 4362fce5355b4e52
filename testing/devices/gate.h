// Blocks a simulated stream until the test opens the gate.
#pragma once

#include <future>

#include "testing/devices/hardware.h"
#include "tools/support/accelerator.h"

namespace plait::testing {

class Gate {
 public:
  Gate(const tools::Accelerator& device, void* stream) {
    device.Select();
    simulated::Launch(static_cast<simulated::Stream*>(stream),
                      [opened = opening_.get_future().share()] { opened.wait(); });
  }

  void Open() { opening_.set_value(); }

 private:
  std::promise<void> opening_;
};

inline plait_state StateOf(const Request& request) {
  plait_result result{sizeof(plait_result)};
  plait_request_test(request.get(), &result);
  return result.state;
}

}  // namespace plait::testing
