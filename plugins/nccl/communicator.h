// The life of one NCCL communicator, which never blocks its caller for long.
#pragma once

#include <future>

#include "plait/plugin.h"
#include "plugins/nccl/library.h"

namespace plait::nccl {

class Communicator {
 public:
  // On the selected device.
  explicit Communicator(const plait_setup& setup);
  ~Communicator();

  ncclComm_t get() const { return handle_; }
  // Whether the last call is over, so that its kernel is on the stream and another may follow.
  // Throws once anything has failed.
  bool IsReady() const;
  // Makes its kernels quit. Only `aborted` may be called afterwards.
  void BeginAbort();
  // Whether the abort is over. From then on, NCCL puts nothing more on any stream.
  bool aborted() const;

 private:
  ncclComm_t handle_ = nullptr;
  std::future<void> released_;
};

}  // namespace plait::nccl
