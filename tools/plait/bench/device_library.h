// A library whose buffers are on a device, and whose calls only enqueue.
#pragma once

#include "tools/plait/bench/benchmark.h"
#include "tools/support/accelerator.h"

namespace plait::bench {

class DeviceLibrary : public Library {
 public:
  // `group` also gathers the results.
  DeviceLibrary(Group group, const plait_memory_provider* provider)
      : Library(group.rank(), group.size()),
        group_(std::move(group)),
        device_(provider, group_.Device(provider)) {}

  bool on_device() const override { return true; }

  std::shared_ptr<float[]> Allocate(uint64_t count) override {
    const std::shared_ptr<std::byte[]> memory = device_.Allocate(count * sizeof(float));
    return {memory, reinterpret_cast<float*>(memory.get())};
  }
  void Copy(float* to, const float* from, uint64_t count) override {
    device_.CopyNow(to, from, count * sizeof(float));
  }
  void Finish() override { device_.Finish(device_.stream()); }

 protected:
  const Group& group() const { return group_; }
  const tools::Accelerator& device() const { return device_; }

 private:
  Group group_;
  tools::Accelerator device_;
};

}  // namespace plait::bench
