// libtorch's tensors in calls, and its autograd across them. docs/rpc.md explains it, and
// docs/installing.md how to build with it.
#ifndef PLAIT_LIBTORCH_RPC_HPP_
#define PLAIT_LIBTORCH_RPC_HPP_

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <span>
#include <utility>
#include <vector>

#include "plait/autograd.hpp"

namespace plait::libtorch {

// The result shares a dense tensor's memory, unless that is scattered over a much larger storage.
// Under Python, release the GIL first.
rpc::Tensor Pack(const at::Tensor& tensor);
at::Tensor Unpack(const rpc::Tensor& tensor);
// A message's tensors. Those that share memory also get the same storage object.
std::vector<at::Tensor> UnpackAll(std::span<const rpc::Tensor> tensors);

// False under NoGradGuard and InferenceMode.
bool IsRecording();

// For rpc::Options.
class Engine final : public rpc::Engine {
 public:
  std::unique_ptr<rpc::LocalPass> BeginPass() override;
  bool IsRecording() override { return libtorch::IsRecording(); }
  rpc::Variable Send(const rpc::Variable& variable) override;
  rpc::Variable Receive(const rpc::Tensor& sent, const rpc::Port& port) override;
  rpc::Variable Add(const rpc::Variable& leaf, const rpc::Variable& sum,
                    rpc::Variable more) override;
  rpc::Tensor Export(const rpc::Variable& gradient) override;
  rpc::Variable Import(const rpc::Tensor& tensor) override;
};

void Backward(const rpc::Agent& agent, uint64_t context, const std::vector<at::Tensor>& losses,
              bool retain_graph = false);
// This worker's parameters, each with its gradient.
std::vector<std::pair<at::Tensor, at::Tensor>> GradientsOf(const rpc::Agent& agent,
                                                           uint64_t context);

}  // namespace plait::libtorch

#endif  // PLAIT_LIBTORCH_RPC_HPP_
