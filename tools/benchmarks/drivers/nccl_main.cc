// Bare NCCL calls in the benchmark loop, under `plait run`. Plait only supplies the memory, and a
// host group to start with. With NCCL_BLOCKS=1 the communicator blocks, as it does by default.
#include <cstdio>
#include <cstdlib>

#include "plugins/nccl/library.h"
#include "tools/plait/bench/device_library.h"

namespace plait::bench {
namespace {

using nccl::lib;

class BareNccl final : public DeviceLibrary {
 public:
  BareNccl() : DeviceLibrary(Group::Create({.backend = "auto"}), MemoryProviderOf("nccl")) {
    nccl::LoadNccl();
    ncclUniqueId id{};
    if (rank() == 0) nccl::Check(lib.ncclGetUniqueId(&id), "start");
    group().Run(Broadcast(id.internal, sizeof(id), 0));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = std::getenv("NCCL_BLOCKS") != nullptr ? 1 : 0;
    device().Select();
    AwaitCall(lib.ncclCommInitRankConfig(&comm_, size(), id, rank(), &config));
  }

  void Close() {
    AwaitCall(lib.ncclCommFinalize(comm_));
    lib.ncclCommDestroy(comm_);
  }

  void Run(plait_kind kind, const float* input, float* output, uint64_t count,
           int /*peer*/) override {
    auto* const stream = static_cast<cudaStream_t>(device().stream());
    if (kind == PLAIT_BARRIER) {
      group().Barrier();
    } else if (kind == PLAIT_ALLREDUCE) {
      AwaitCall(lib.ncclAllReduce(input, output, count, ncclFloat32, ncclSum, comm_, stream));
    } else if (kind == PLAIT_ALLGATHER) {
      AwaitCall(lib.ncclAllGather(input, output, count, ncclFloat32, comm_, stream));
    } else {
      throw Error(PLAIT_ERROR_UNSUPPORTED, "choose allreduce or allgather");
    }
  }

  double Max(double value) override {
    group().Run(Allreduce(&value, &value, 1, PLAIT_MAX));
    return value;
  }

 private:
  void AwaitCall(ncclResult_t state) const {
    while (state == ncclInProgress) nccl::Check(lib.ncclCommGetAsyncError(comm_, &state), "go on");
    nccl::Check(state, "go on");
  }

  ncclComm_t comm_ = nullptr;
};

}  // namespace
}  // namespace plait::bench

int main(int argc, char** argv) try {
  const plait::bench::Settings settings = plait::bench::PeerSettings({argv, argv + argc});
  plait::bench::BareNccl library;
  const bool right = plait::bench::RunBenchmark(library, settings);
  library.Close();
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
