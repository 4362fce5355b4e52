// The benchmark over MPI. tools/race builds it against each MPI.
#include <cstdio>
#include <fstream>
#include <sstream>

#include <mpi.h>

#include "tools/plait/bench/benchmark.h"

namespace {

int Call(plait_kind kind, const float* in, float* out, int n, int peer) {
  MPI_Comm world = MPI_COMM_WORLD;
  switch (kind) {
    case PLAIT_ALLREDUCE:
      return MPI_Allreduce(MPI_IN_PLACE, out, n, MPI_FLOAT, MPI_SUM, world);
    case PLAIT_REDUCE:
      return MPI_Reduce(in, out, n, MPI_FLOAT, MPI_SUM, peer, world);
    case PLAIT_BROADCAST:
      return MPI_Bcast(out, n, MPI_FLOAT, peer, world);
    case PLAIT_ALLGATHER:
      return MPI_Allgather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, world);
    case PLAIT_GATHER:
      return MPI_Gather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, peer, world);
    case PLAIT_SCATTER:
      return MPI_Scatter(in, n, MPI_FLOAT, out, n, MPI_FLOAT, peer, world);
    case PLAIT_REDUCE_SCATTER:
      return MPI_Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, world);
    case PLAIT_ALLTOALL:
      return MPI_Alltoall(in, n, MPI_FLOAT, out, n, MPI_FLOAT, world);
    case PLAIT_SEND:
      return MPI_Send(in, n, MPI_FLOAT, peer, 0, world);
    case PLAIT_RECV:
      return MPI_Recv(out, n, MPI_FLOAT, peer, 0, world, MPI_STATUS_IGNORE);
    default:
      return MPI_Barrier(world);
  }
}

bool IsInSharedMapping(const void* memory) {
  const auto address = reinterpret_cast<uintptr_t>(memory);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t start = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> start >> dash >> end >> permissions;
    if (start <= address && address < end) return permissions.ends_with('s');
  }
  return false;
}

class MpiLibrary final : public plait::bench::Library {
 public:
  MpiLibrary(int rank, int size, bool shared) : Library(rank, size), shared_(shared) {}

  // Intel MPI takes this from its shared heap, if I_MPI_SHM_HEAP is set.
  std::shared_ptr<float[]> Allocate(uint64_t count) override {
    if (!shared_) return Library::Allocate(count);
    float* memory = nullptr;
    MPI_Alloc_mem(static_cast<MPI_Aint>((count + 1) * sizeof(float)), MPI_INFO_NULL,
                  static_cast<void*>(&memory));
    return {memory, MPI_Free_mem};
  }

  void Run(plait_kind kind, const float* in, float* out, uint64_t count, int peer) override {
    Call(kind, in, out, static_cast<int>(count), peer);
  }

  double Max(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

 private:
  bool shared_;
};

}  // namespace

int main(int argc, char** argv) {
  const plait::bench::Settings settings = plait::bench::PeerSettings({argv, argv + argc});
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MpiLibrary library(rank, size, settings.shared);
  // An MPI may ignore the request in silence.
  if (settings.shared && IsInSharedMapping(library.Allocate(1 << 20).get())) {
    std::puts("MPI_Alloc_mem gives shared memory");
  }
  const bool right = RunBenchmark(library, settings);
  MPI_Finalize();
  return right ? 0 : 1;
}
