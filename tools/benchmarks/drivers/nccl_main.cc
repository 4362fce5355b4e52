// Bare NCCL calls in the benchmark loop, under `plait run`. Plait only supplies the memory, and a
// host group to start with. As in PyTorch, the communicator blocks, and an event follows each call.
#include <cstdio>

#include "plugins/nccl/library.h"
#include "tools/plait/bench/device_library.h"

namespace plait::bench {
namespace {

using nccl::lib;

class BareNccl final : public DeviceLibrary {
 public:
  BareNccl() : DeviceLibrary(Group::Create({.backend = "auto"}), MemoryProviderOf("nccl")) {
    nccl::LoadCuda();
    nccl::LoadNccl();
    ncclUniqueId id{};
    if (rank() == 0) nccl::Check(lib.ncclGetUniqueId(&id), "start");
    group().Run(Broadcast(id.internal, sizeof(id), 0));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    device().Select();
    nccl::Check(lib.ncclCommInitRankConfig(&comm_, size(), id, rank(), &config), "start");
    nccl::Check(lib.cuEventCreate(&end_, CU_EVENT_DISABLE_TIMING), "make an event");
  }

  void Close() {
    nccl::Check(lib.ncclCommFinalize(comm_), "finish");
    lib.ncclCommDestroy(comm_);
  }

  void Run(plait_kind kind, const float* input, float* output, uint64_t count,
           int /*peer*/) override {
    auto* const stream = static_cast<cudaStream_t>(device().stream());
    if (kind == PLAIT_BARRIER) {
      group().Barrier();
    } else if (kind == PLAIT_ALLREDUCE) {
      Record(lib.ncclAllReduce(input, output, count, ncclFloat32, ncclSum, comm_, stream));
    } else if (kind == PLAIT_ALLGATHER) {
      Record(lib.ncclAllGather(input, output, count, ncclFloat32, comm_, stream));
    } else {
      throw Error(PLAIT_ERROR_UNSUPPORTED, "choose allreduce or allgather");
    }
  }

  double Max(double value) override {
    group().Run(Allreduce(&value, &value, 1, PLAIT_MAX));
    return value;
  }

 private:
  void Record(ncclResult_t called) const {
    nccl::Check(called, "start a collective");
    nccl::Check(lib.cuEventRecord(end_, nccl::StreamOf(device().stream())), "record an event");
  }

  ncclComm_t comm_ = nullptr;
  CUevent end_ = nullptr;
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
