// The life of one NCCL communicator. Thread-safe.
//
// It is a blocking one, as PyTorch's is, since the other kind starts a thread for every launch. A
// call may thus be stuck in NCCL when the abort comes, and ncclCommAbort frees what that call uses.
// But within a group, ncclCommAbort only sets the flags that make calls and kernels quit, and
// ncclGroupEnd does the freeing. So the abort waits between the two until every call has left.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <shared_mutex>

#include "plait/error.hpp"
#include "plait/plugin.h"
#include "plugins/boundary/threads.h"
#include "plugins/nccl/library.h"

namespace plait::nccl {

// What every rank of a communicator agrees on.
struct Ranks {
  int count;  // 0 in a question about the plugin in general.
  bool reduce_float8;
};

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // On the selected device.
  static std::shared_ptr<Communicator> Open(const plait_setup& setup);

  int rank() const { return rank_; }
  const Ranks& ranks() const { return ranks_; }
  bool aborted() const { return aborted_; }

  // Gives `call` the handle, or throws after an abort.
  template <typename Call>
  void Use(Call call) {
    if (!aborted_) {
      const std::shared_lock lock(users_);
      if (!aborted_) return call(handle_);
    }
    throw Error(PLAIT_ERROR_ABORTED, "aborted");
  }
  // Runs `body` with the communicator's device selected, on a thread that can be abandoned.
  template <typename Body>
  std::future<void> OnNewThread(Body body) {
    return plugin::RunDetached([self = shared_from_this(), body = std::move(body)] {
      // NCCL restores the thread's device after a call, and with none would initialize device 0.
      lib.cuCtxSetCurrent(self->context_);
      const RelaxedCaptureMode relaxed;
      body(*self);
    });
  }
  // Throws if anything has failed, or there has been an abort.
  void CheckHealthy();
  // Makes its calls and kernels quit, and does not wait for that.
  void Abort() noexcept;
  // Waits a while for NCCL to let go, unless graphs will keep it from doing so.
  void Close(bool has_graphs) noexcept;

 private:
  void Initialize(const ncclUniqueId& id);

  int rank_ = 0;
  Ranks ranks_{};
  CUcontext context_ = nullptr;
  ncclComm_t handle_ = nullptr;  // Set before `has_handle_`, unless NCCL gave none.
  std::promise<void> has_handle_;
  std::promise<void> released_;
  std::shared_mutex users_;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> releasing_ = false;  // A thread has taken on aborting or destroying it.
};

}  // namespace plait::nccl
