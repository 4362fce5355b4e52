// A backward pass, in two waves from its losses. The worker that has those is its root.
//
// 1. Discovery marks the messages whose tensors reach a loss. So nothing waits for the gradient of
//    a result that was never used. A request is answered once all that it led to is.
// 2. The first gradient to reach a worker starts its engine, which runs once over all that was
//    marked there, and takes the other gradients as they come. That first request is answered once
//    the worker's part, and every part that it started, is over. The others are answered at once.
//    So the root learns of the end (Dijkstra and Scholten's termination detection).
//
// The worker that meets a failure tells all the others, since they may be waiting for gradients.
#pragma once

#include "rpc/autograd/contexts.h"

namespace plait::rpc::detail {

void Backward(Worker& worker, uint64_t context, const std::vector<Variable>& losses,
              bool retain_graph);

// On the poller. The first two throw if the request cannot be served.
void OnDiscover(Worker& worker, const Frame& frame, const std::shared_ptr<Responder>& responder);
void OnGradient(Worker& worker, Frame frame, const std::shared_ptr<Responder>& responder);
void OnAbort(Worker& worker, const Frame& frame);

}  // namespace plait::rpc::detail
