// The benchmark over MPI. tools/race builds it against each MPI.
#include <mpi.h>

#include "tools/plait/bench/benchmark.h"

namespace {

class MpiLibrary final : public plait::bench::Library {
 public:
  MpiLibrary() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void Run(plait_kind kind, const float* in, float* out, uint64_t count, int peer) override {
    const int n = static_cast<int>(count);
    MPI_Comm world = MPI_COMM_WORLD;
    switch (kind) {
      case PLAIT_ALLREDUCE:
        MPI_Allreduce(MPI_IN_PLACE, out, n, MPI_FLOAT, MPI_SUM, world);
        break;
      case PLAIT_REDUCE:
        MPI_Reduce(in, out, n, MPI_FLOAT, MPI_SUM, peer, world);
        break;
      case PLAIT_BROADCAST:
        MPI_Bcast(out, n, MPI_FLOAT, peer, world);
        break;
      case PLAIT_ALLGATHER:
        MPI_Allgather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, world);
        break;
      case PLAIT_GATHER:
        MPI_Gather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, peer, world);
        break;
      case PLAIT_SCATTER:
        MPI_Scatter(in, n, MPI_FLOAT, out, n, MPI_FLOAT, peer, world);
        break;
      case PLAIT_REDUCE_SCATTER:
        MPI_Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, world);
        break;
      case PLAIT_ALLTOALL:
        MPI_Alltoall(in, n, MPI_FLOAT, out, n, MPI_FLOAT, world);
        break;
      case PLAIT_SEND:
        MPI_Send(in, n, MPI_FLOAT, peer, 0, world);
        break;
      case PLAIT_RECV:
        MPI_Recv(out, n, MPI_FLOAT, peer, 0, world, MPI_STATUS_IGNORE);
        break;
      default:
        MPI_Barrier(world);
    }
  }

  double Max(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

 private:
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  const plait::bench::Settings settings = plait::bench::PeerSettings({argv, argv + argc});
  MPI_Init(nullptr, nullptr);
  MpiLibrary library;
  const bool right = RunBenchmark(library, settings);
  MPI_Finalize();
  return right ? 0 : 1;
}
