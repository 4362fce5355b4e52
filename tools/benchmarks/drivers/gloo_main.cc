// The benchmark's allreduce over bare Gloo, as PyTorch calls it. tools/benchmarks/compare_engines
// runs it under `plait run`, with GLOO_STORE naming an empty directory.
#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <cstdlib>

#include "tools/plait/bench/benchmark.h"

namespace {

using Reduction = void (*)(void*, const void*, const void*, size_t);

class GlooLibrary final : public plait::bench::Library {
 public:
  GlooLibrary(int rank, int size, const char* directory)
      : Library(rank, size), context_(std::make_shared<gloo::rendezvous::Context>(rank, size)) {
    gloo::rendezvous::FileStore store(directory);
    std::shared_ptr<gloo::transport::Device> device =
        gloo::transport::tcp::CreateDevice("127.0.0.1");
    context_->connectFullMesh(store, device);
  }

  void Run(plait_kind kind, const float* /*in*/, float* out, uint64_t count,
           int /*peer*/) override {
    if (kind == PLAIT_ALLREDUCE) return Allreduce(out, count, &gloo::sum<float>);
    gloo::BarrierOptions options(context_);
    gloo::barrier(options);
  }

  double Max(double value) override {
    Allreduce(&value, 1, &gloo::max<double>);
    return value;
  }

 private:
  template <typename T>
  void Allreduce(T* data, uint64_t count, Reduction reduction) {
    gloo::AllreduceOptions options(context_);
    options.setOutput(data, count);
    options.setReduceFunction(reduction);
    gloo::allreduce(options);
  }

  std::shared_ptr<gloo::rendezvous::Context> context_;
};

}  // namespace

int main(int argc, char** argv) {
  const plait::bench::Settings settings = plait::bench::PeerSettings({argv, argv + argc});
  const char* const directory = std::getenv("GLOO_STORE");
  const char* const rank = std::getenv("RANK");
  const char* const size = std::getenv("WORLD_SIZE");
  if (directory == nullptr || rank == nullptr || size == nullptr) return 2;
  GlooLibrary library(std::stoi(rank), std::stoi(size), directory);
  return RunBenchmark(library, settings) ? 0 : 1;
}
