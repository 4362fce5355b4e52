// For the tests here: a graph on a simulated GPU.
#pragma once

#include <functional>

#include "plugins/nccl/test_ranks.h"

namespace plait::testing {

class Graph {
 public:
  // Captures what `body` puts on the accelerator's stream.
  explicit Graph(const std::function<void()>& body) {
    CUgraph graph = nullptr;
    EXPECT_EQ(cuStreamBeginCapture(stream(), CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
    body();
    EXPECT_EQ(cuStreamEndCapture(stream(), &graph), CUDA_SUCCESS);
    cuGraphInstantiateWithFlags(&exec_, graph, 0);
    cuGraphDestroy(graph);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cuGraphExecDestroy(exec_); }

  void Launch() const { cuGraphLaunch(exec_, stream()); }
  void Replay() const {
    Launch();
    accelerator->Finish(stream());
  }

 private:
  static CUstream stream() { return static_cast<CUstream>(accelerator->stream()); }

  CUgraphExec exec_ = nullptr;
};

}  // namespace plait::testing
