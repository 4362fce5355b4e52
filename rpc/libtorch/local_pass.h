// One worker's part of a distributed backward pass, as a single run of libtorch's engine. So nodes,
// hooks and checkpoints behave as in a local pass.
//
// Two kinds of node join the graph to other workers. A RecvNode, which runs as soon as it can,
// sends a gradient back. A CallbackNode, which runs when nothing else can, waits for gradients.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <memory>

#include "plait/autograd.hpp"

namespace plait::libtorch::detail {

// What an rpc::Variable points to.
struct Variable {
  at::Tensor tensor;
  torch::autograd::Edge edge{};  // As of the send, whatever is done to the tensor in place later.
};

inline const Variable& Unwrap(const rpc::Variable& variable) {
  return *static_cast<const Variable*>(variable.get());
}
inline rpc::Variable WithEdge(const at::Tensor& tensor) {
  if (!tensor.requires_grad()) return nullptr;
  return std::make_shared<Variable>(tensor, torch::autograd::impl::gradient_edge(tensor));
}
inline rpc::Variable WithoutEdge(at::Tensor tensor) {
  return tensor.defined() ? std::make_shared<Variable>(std::move(tensor)) : nullptr;
}

// Makes a received tensor's gradient go back to `port`.
void AttachRecvNode(const at::Tensor& tensor, const rpc::Port& port);
std::unique_ptr<rpc::LocalPass> MakeLocalPass();

}  // namespace plait::libtorch::detail
