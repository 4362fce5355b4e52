#include "plugins/nccl/communicator.h"

#include <thread>

#include "plugins/boundary/host.h"
#include "plugins/boundary/threads.h"

namespace plait::nccl {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// For what has completed here to leave this host, and for NCCL to let go.
constexpr auto kCloseTimeout = 3s;

struct RankInfo {
  int version;
  ncclUniqueId id;  // Rank 0's.
};

ncclUniqueId ExchangeUniqueId(const plait_setup& setup) {
  RankInfo own{lib.nccl_version};
  if (setup.rank == 0) Check(lib.ncclGetUniqueId(&own.id), "start its rendezvous");
  const std::vector<RankInfo> all = AllgatherStructs(setup, own);
  for (int rank = 1; rank < setup.size; ++rank) {
    if (all[rank].version == all[0].version) continue;
    throw Error(PLAIT_ERROR_MISMATCH, "rank 0 has NCCL " + VersionText(all[0].version) +
                                          " but rank " + std::to_string(rank) + " has " +
                                          VersionText(all[rank].version) + "; give all the same");
  }
  return all[0].id;
}

// Destroying waits for the other ranks of this host. Both that and aborting wait for the kernels of
// other communicators, which may quit only once those are aborted too. So each has its own thread.
std::future<void> Release(decltype(lib.ncclCommAbort) release, ncclComm_t handle) {
  CUcontext context = nullptr;
  lib.cuCtxGetCurrent(&context);
  return RunDetached([=] {
    // NCCL restores the thread's device afterwards, and with none would initialize device 0.
    lib.cuCtxSetCurrent(context);
    const RelaxedCaptureMode relaxed;
    release(handle);
  });
}

}  // namespace

Communicator::Communicator(const plait_setup& setup) {
  const ncclUniqueId id = ExchangeUniqueId(setup);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  try {
    Check(lib.ncclCommInitRankConfig(&handle_, setup.size, id, setup.rank, &config), "start");
    for (; !IsReady(); std::this_thread::sleep_for(500us)) CheckHost(setup.check(&setup));
  } catch (...) {
    if (handle_ != nullptr) Release(lib.ncclCommAbort, handle_).wait_for(kCloseTimeout);
    throw;
  }
}

Communicator::~Communicator() {
  const auto deadline = std::chrono::steady_clock::now() + kCloseTimeout;
  Guard([&] {
    if (handle_ == nullptr) return;
    Check(lib.ncclCommFinalize(handle_), "finish");
    for (; !IsReady(); std::this_thread::sleep_for(100us)) {
      if (std::chrono::steady_clock::now() > deadline) return;
    }
    released_ = Release(lib.ncclCommDestroy, handle_);
    handle_ = nullptr;
  });
  Guard([&] {
    BeginAbort();
    released_.wait_until(deadline);
  });
}

bool Communicator::IsReady() const {
  ncclResult_t state = ncclSuccess;
  Check(lib.ncclCommGetAsyncError(handle_, &state), "tell its state");
  Check(state, "go on");
  return state == ncclSuccess;
}

void Communicator::BeginAbort() {
  if (handle_ == nullptr) return;
  released_ = Release(lib.ncclCommAbort, handle_);
  handle_ = nullptr;
}

bool Communicator::aborted() const {
  return released_.valid() && released_.wait_for(0s) == std::future_status::ready;
}

}  // namespace plait::nccl
