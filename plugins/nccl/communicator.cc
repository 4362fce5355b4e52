#include "plugins/nccl/communicator.h"

#include <algorithm>
#include <mutex>

#include "plugins/boundary/host.h"

namespace plait::nccl {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// For what has completed here to leave this host, and for NCCL to let go.
constexpr auto kCloseTimeout = 3s;
constexpr int kOldestFloat8Architecture = 9;

struct RankInfo {
  int version;
  int architecture;
  ncclUniqueId id;  // Rank 0's.
};

std::vector<RankInfo> ExchangeInfo(const plait_setup& setup) {
  RankInfo own{lib.nccl_version};
  CUdevice device{};
  Check(lib.cuCtxGetDevice(&device), "tell the device");
  Check(lib.cuDeviceGetAttribute(&own.architecture, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                 device),
        "tell the device's architecture");
  if (setup.rank == 0) Check(lib.ncclGetUniqueId(&own.id), "start its rendezvous");
  std::vector<RankInfo> all = AllgatherStructs(setup, own);
  for (int rank = 1; rank < setup.size; ++rank) {
    if (all[rank].version == all[0].version) continue;
    throw Error(PLAIT_ERROR_MISMATCH, "rank 0 has NCCL " + VersionText(all[0].version) +
                                          " but rank " + std::to_string(rank) + " has " +
                                          VersionText(all[rank].version) + "; give all the same");
  }
  return all;
}

}  // namespace

std::shared_ptr<Communicator> Communicator::Open(const plait_setup& setup) {
  const RelaxedCaptureMode relaxed;
  const std::vector<RankInfo> all = ExchangeInfo(setup);
  auto made = std::make_shared<Communicator>();
  made->rank_ = setup.rank;
  made->ranks_ = {setup.size, std::ranges::min(all, {}, &RankInfo::architecture).architecture >=
                                  kOldestFloat8Architecture};
  lib.cuCtxGetCurrent(&made->context_);
  std::future<void> initialized =
      made->OnNewThread([id = all[0].id](Communicator& self) { self.Initialize(id); });
  try {
    while (initialized.wait_for(500us) != std::future_status::ready) CheckHost(setup.check(&setup));
    initialized.get();
  } catch (...) {
    made->Abort();
    made->Close(false);
    throw;
  }
  return made;
}

// Within a group, the handle comes at once, so that an abort can end the wait for the other ranks.
void Communicator::Initialize(const ncclUniqueId& id) {
  const std::shared_lock lock(users_);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  lib.ncclGroupStart();
  const ncclResult_t result =
      lib.ncclCommInitRankConfig(&handle_, ranks_.count, id, rank_, &config);
  has_handle_.set_value();
  const ncclResult_t ended = lib.ncclGroupEnd();
  Check(result, "start");
  Check(ended, "start");
}

void Communicator::CheckHealthy() {
  Use([](ncclComm_t handle) {
    ncclResult_t state = ncclSuccess;
    Check(lib.ncclCommGetAsyncError(handle, &state), "tell its state");
    Check(state, "go on");
  });
}

// Freeing waits for the kernels of other communicators, which may quit only once those are aborted
// too, and for every graph that has captured this one. So it has a thread of its own.
void Communicator::Abort() noexcept {
  aborted_ = true;
  if (releasing_.exchange(true)) return;
  const plait_status status = Guard([&] {
    OnNewThread([](Communicator& self) {
      self.has_handle_.get_future().wait();
      lib.ncclGroupStart();
      if (self.handle_ != nullptr) lib.ncclCommAbort(self.handle_);
      std::unique_lock(self.users_).unlock();
      lib.ncclGroupEnd();
      self.released_.set_value();
    });
  });
  if (status != PLAIT_OK) releasing_ = false;  // The next call tries again.
}

void Communicator::Close(bool has_graphs) noexcept {
  const plait_status status = Guard([&] {
    const std::future<void> released = released_.get_future();
    if (!aborted_) {
      OnNewThread([](Communicator& self) {
        const auto finalize = [](ncclComm_t handle) {
          Check(lib.ncclCommFinalize(handle), "finish");
        };
        if (Guard([&] { self.Use(finalize); }) != PLAIT_OK) return self.Abort();
        if (self.releasing_.exchange(true)) return;
        lib.ncclCommDestroy(self.handle_);
        self.released_.set_value();
      });
    }
    // NCCL keeps the communicator for its graphs. After an abort, their replays would give junk.
    if (!has_graphs && released.wait_for(kCloseTimeout) != std::future_status::ready) Abort();
  });
  if (status != PLAIT_OK) Abort();
}

}  // namespace plait::nccl
